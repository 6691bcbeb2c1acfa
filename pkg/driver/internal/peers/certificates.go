package peers

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/secretdir"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/config"
)

// The DNS names in the certificates of nodes and of controllers.
const (
	nodeName       = "hawser-peer"
	controllerName = adminapi.ControllerName
)

// identity is the contents of the secretDir.
type identity struct {
	files       map[string]string
	pair        tls.Certificate
	authorities *x509.CertPool
}

func (p *Peers) readIdentity() (*identity, error) {
	secret, err := secretdir.Read(p.secretDir)
	if err != nil {
		return nil, fault.Precondition.Errorf("the peers' secretDir cannot be read; mount the Secret there: %w", err)
	}
	if last := p.lastGood.Load(); last != nil && maps.Equal(last.files, secret) {
		return last, nil // each connection keeps its identity, so a thousand should share one
	}
	read := &identity{files: secret}
	if read.pair, read.authorities, err = secretdir.Certificates(secret); err != nil {
		return nil, fault.Precondition.Errorf("%s %w", p.secretDir, err)
	}
	p.lastGood.Store(read)
	return read, nil
}

// identity reads the Secret each time, so that a renewal needs no restart. Kubelet empties the directory of a Secret
// that has been deleted, so the last good contents serve until there are new ones.
func (p *Peers) identity() (*identity, error) {
	_, err := p.readIdentity()
	if last := p.lastGood.Load(); last != nil {
		return last, nil
	}
	return nil, err
}

// tlsConfig serves both ends of a connection.
func (i *identity) tlsConfig() *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{i.pair}, ServerName: nodeName,
		RootCAs: i.authorities, ClientCAs: i.authorities, ClientAuth: tls.RequireAndVerifyClientCert,
		SessionTicketsDisabled: true,
		// The authority may also sign certificates that are not for Hawser.
		VerifyConnection: func(s tls.ConnectionState) error {
			if !hasName(s.PeerCertificates[0], nodeName) && !hasName(s.PeerCertificates[0], controllerName) {
				return errors.New("the certificate has neither the name " + nodeName + " nor " + controllerName)
			}
			return nil
		},
	}
}

// ControllerTLS is for a controller's connections from the operator.
func (p *Peers) ControllerTLS(*tls.ClientHelloInfo) (*tls.Config, error) {
	own, err := p.identity()
	if err != nil {
		return nil, err
	}
	return adminapi.ControllerTLS(own.pair, own.authorities), nil
}

func hasName(certificate *x509.Certificate, name string) bool {
	return slices.ContainsFunc(certificate.DNSNames, func(have string) bool { return strings.EqualFold(have, name) })
}

// fromController reports whether a call came with a controller's certificate.
func fromController(ctx context.Context) bool {
	caller, ok := peer.FromContext(ctx)
	if !ok {
		return false
	}
	session, ok := caller.AuthInfo.(credentials.TLSInfo)
	return ok && hasName(session.State.PeerCertificates[0], controllerName)
}

// Check says what is wrong with the certificate in the secretDir.
func (p *Peers) Check() error {
	own, err := p.readIdentity()
	if err != nil {
		return err
	}
	name, uses, purpose := controllerName, []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}, "serve a client"
	if p.mode != config.ModeController {
		name, uses, purpose = nodeName, append(uses, x509.ExtKeyUsageServerAuth), "serve both ends of a connection"
		if hasName(own.pair.Leaf, controllerName) {
			return fault.Precondition.Errorf("the peers' tls.crt has the name %s, with which this node could "+
				"delete the volumes of all others; give nodes a certificate of their own", controllerName)
		}
	}
	chain := x509.NewCertPool()
	for _, der := range own.pair.Certificate[1:] {
		if certificate, err := x509.ParseCertificate(der); err == nil {
			chain.AddCert(certificate)
		}
	}
	for _, use := range uses {
		if _, err := own.pair.Leaf.Verify(x509.VerifyOptions{
			DNSName: name, Roots: own.authorities, Intermediates: chain, KeyUsages: []x509.ExtKeyUsage{use},
		}); err != nil {
			return fault.Precondition.Errorf("the peers' tls.crt must be signed by ca.crt, have the name %s, "+
				"and %s: %w", name, purpose, err)
		}
	}
	return nil
}

// Expiry returns the end of the certificate in use, or the zero time if there is none.
func (p *Peers) Expiry() time.Time {
	own, err := p.identity()
	if err != nil {
		return time.Time{}
	}
	return own.pair.Leaf.NotAfter
}
