package release

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

// Asker puts a question to a server, and fills in its answer.
type Asker = driverpod.Asker

// Executor runs a command in a server's container. Its error is what the command said on standard error.
type Executor func(ctx context.Context, s driverpod.Server, stdin io.Reader, stdout io.Writer, command ...string) error

// Exec runs commands as kubectl exec would.
func Exec(config *rest.Config, api kube.Client) Executor {
	return func(ctx context.Context, s driverpod.Server, stdin io.Reader, stdout io.Writer, command ...string) error {
		if !s.Running() {
			return errors.New("the container is not running")
		}
		options := &corev1.PodExecOptions{
			Container: s.Container.Name, Command: command, Stdin: stdin != nil, Stdout: true, Stderr: true,
		}
		request := api.CoreV1().RESTClient().Get().Namespace(s.Pod.Namespace).Resource("pods").Name(s.Pod.Name).
			SubResource("exec").VersionedParams(options, scheme.ParameterCodec)
		executor, err := remotecommand.NewSPDYExecutor(config, http.MethodPost, request.URL())
		if err != nil {
			return err
		}
		var stderr excerpt
		streams := remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout, Stderr: &stderr}
		if err := executor.StreamWithContext(ctx, streams); err != nil {
			said := strings.TrimPrefix(strings.TrimPrefix(string(stderr), "hawser: "), "Error: ")
			return errors.New(cmp.Or(strings.TrimSpace(said), err.Error()))
		}
		return nil
	}
}

// excerpt keeps only the start of what a command says, since a tenant's pod could say anything.
type excerpt []byte

func (e *excerpt) Write(text []byte) (int, error) {
	*e = append(*e, text[:min(len(text), 64<<10-len(*e))]...)
	return len(text), nil
}

// Ask is an Asker that runs `hawser ask` in the server's container.
func (exec Executor) Ask(ctx context.Context, s driverpod.Server, method adminapi.Method, question, answer any) error {
	text, err := json.Marshal(question)
	if err != nil {
		return err
	}
	var stdout bytes.Buffer
	err = exec(ctx, s, bytes.NewReader(text), &stdout, "hawser", "ask", endpointOf(s), string(method))
	if err != nil {
		return err
	}
	if err := json.Unmarshal(stdout.Bytes(), answer); err != nil {
		return fmt.Errorf("the server's answer cannot be read; use the plugin of the installed release: %w", err)
	}
	return nil
}

func endpointOf(s driverpod.Server) string {
	for _, arg := range s.Container.Args {
		if endpoint, found := strings.CutPrefix(arg, "--endpoint="); found {
			return endpoint
		}
	}
	return "unix:///run/hawser/csi.sock"
}
