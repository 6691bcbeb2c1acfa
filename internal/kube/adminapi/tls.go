package adminapi

import (
	"crypto/tls"
	"crypto/x509"
)

// ControllerName is the DNS name in the certificate that only the controller and the operator hold.
const ControllerName = "hawser-controller"

// ControllerTLS serves both ends of a connection from the operator to a controller, each of which must show that
// certificate. It is made only for clients, so the usual check of a server would refuse it.
func ControllerTLS(own tls.Certificate, authorities *x509.CertPool) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{own}, SessionTicketsDisabled: true,
		ClientAuth: tls.RequireAnyClientCert, InsecureSkipVerify: true,
		VerifyConnection: func(s tls.ConnectionState) error {
			chain := x509.NewCertPool()
			for _, certificate := range s.PeerCertificates[1:] {
				chain.AddCert(certificate)
			}
			_, err := s.PeerCertificates[0].Verify(x509.VerifyOptions{
				DNSName: ControllerName, Roots: authorities, Intermediates: chain,
				KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
			})
			return err
		},
	}
}
