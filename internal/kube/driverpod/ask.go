package driverpod

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/base/secretdir"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
)

const maxAnswerMiB = 64

// Asker puts a question to a server, and fills in its answer.
type Asker func(ctx context.Context, s Server, method adminapi.Method, question, answer any) error

// HTTPAddress returns the address of the server's HTTP endpoint. The chart names its port after the container.
func (s Server) HTTPAddress() string {
	var number int32
	for _, port := range s.Container.Ports {
		if port.Name == s.Container.Name {
			number = port.ContainerPort
		}
	}
	return net.JoinHostPort(s.Pod.Status.PodIP, fmt.Sprint(number))
}

// AskOverTLS returns a function that calls a controller's methods for standbys, with the certificate in secretDir.
func AskOverTLS(secretDir string) Asker {
	return func(ctx context.Context, s Server, method adminapi.Method, question, answer any) error {
		client, err := controllerClient(secretDir)
		if err != nil {
			return err
		}
		text, err := json.Marshal(question)
		if err != nil {
			return err
		}
		url := "https://" + s.HTTPAddress() + adminapi.StandbyPath + string(method)
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(text))
		if err != nil {
			return err
		}
		reply, err := client.Do(request)
		if err != nil {
			return err
		}
		defer reply.Body.Close()
		if text, err = bounded.Read(reply.Body, maxAnswerMiB); err != nil {
			return err
		} else if reply.StatusCode != http.StatusOK {
			return errors.New(strings.TrimSpace(string(text)))
		}
		return json.Unmarshal(text, answer)
	}
}

// controllerClient reads the Secret at each call, so that a renewal needs no restart. It uses no proxy.
func controllerClient(secretDir string) (*http.Client, error) {
	secret, err := secretdir.Read(secretDir)
	if err != nil {
		return nil, fmt.Errorf("the controller's certificate cannot be read: %w", err)
	}
	own, authorities, err := secretdir.Certificates(secret)
	if err != nil {
		return nil, fmt.Errorf("%s %w", secretDir, err)
	}
	config := adminapi.ControllerTLS(own, authorities)
	return &http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}, nil
}
