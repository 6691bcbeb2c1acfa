package secretdir

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
)

// Certificates reads a Secret's tls.crt and tls.key, and its ca.crt. An error's text follows the Secret's name.
func Certificates(secret map[string]string) (own tls.Certificate, authorities *x509.CertPool, err error) {
	pem := func(key string) []byte { return []byte(strings.TrimSpace(strings.TrimPrefix(secret[key], "\uFEFF"))) }
	if authorities = x509.NewCertPool(); !authorities.AppendCertsFromPEM(pem("ca.crt")) {
		return own, nil, errors.New("has no ca.crt with a PEM certificate")
	}
	if own, err = tls.X509KeyPair(pem("tls.crt"), pem("tls.key")); err != nil {
		return own, nil, fmt.Errorf("has no tls.crt and tls.key that go together: %w", err)
	}
	return own, authorities, nil
}
