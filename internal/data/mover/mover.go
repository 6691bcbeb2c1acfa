// Package mover is what `kubectl hawser move` and the pods that it starts tell each other.
package mover

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"time"
)

// Port is where the pod that has the old volume listens.
const Port = 9828

const (
	// Name labels the objects of a move.
	Name = "hawser-mover"
	// Finalizer reserves a deleted claim's name, so that nothing provisions an empty volume under that name.
	Finalizer = "csi.hawser.io/move"
	// FormerUIDs is an annotation with the comma-separated UIDs that a claim had before moves recreated it.
	// On a PersistentVolume, which no tenant can write, it has those of the claims that the volume goes on from.
	FormerUIDs = "csi.hawser.io/former-uids"
)

// Progress is one line of the receiving pod's log, in JSON.
type Progress struct {
	// Done and Total are bytes of the source. A final pass does not measure Total.
	Done  int64 `json:"done"`
	Total int64 `json:"total"`
	// Copied is how many bytes differed.
	Copied int64 `json:"copied"`
	// Waiting means that the receiver has caught up, and waits to be told to make its final pass.
	Waiting bool `json:"waiting,omitempty"`
}

// NewKey returns a certificate and its key in PEM. Both pods of one move have it, and trust no other.
func NewKey() ([]byte, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	// The certificate is deleted with its move, so it never expires, and no node's clock matters.
	self := &x509.Certificate{DNSNames: []string{Name}, NotBefore: time.Unix(0, 0), NotAfter: time.Unix(1<<37, 0)}
	certificate, err := x509.CreateCertificate(rand.Reader, self, self, public, private)
	if err != nil {
		return nil, err
	}
	secret, err := x509.MarshalPKCS8PrivateKey(private)
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})
	return append(text, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: secret})...), err
}

// TLS returns the configuration of either end, given what NewKey made.
func TLS(key []byte) (*tls.Config, error) {
	pair, err := tls.X509KeyPair(key, key)
	if err != nil {
		return nil, fmt.Errorf("the move's key: %w", err)
	}
	trusted := x509.NewCertPool()
	trusted.AddCert(pair.Leaf)
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{pair}, DynamicRecordSizingDisabled: true,
		ServerName: Name, RootCAs: trusted, ClientCAs: trusted, ClientAuth: tls.RequireAndVerifyClientCert,
	}, nil
}
