package sim

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"net"
	"testing"
	"time"
)

// An Authority issues certificates.
type Authority struct {
	// PEM is its own certificate, for a ca.crt.
	PEM string
	// Version1 makes it issue as Flocker's CA does: with extensions, but in a format that has none.
	Version1 bool

	t    testing.TB
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

// A Pair is a certificate and its key, for a tls.crt and a tls.key.
type Pair struct{ Cert, Key string }

// NewAuthority makes a CA that nobody trusts yet.
func NewAuthority(t testing.TB) *Authority {
	t.Helper()
	a := &Authority{t: t, key: newKey(t), cert: template(rand.Text())}
	a.cert.IsCA, a.cert.BasicConstraintsValid = true, true
	der, err := x509.CreateCertificate(rand.Reader, a.cert, a.cert, a.key.Public(), a.key)
	Must(t, err)
	a.PEM = encode("CERTIFICATE", der)
	return a
}

// Issue signs a certificate for a common name and for hosts, which are names or addresses.
func (a *Authority) Issue(commonName string, hosts ...string) Pair {
	a.t.Helper()
	cert, key := template(commonName), newKey(a.t)
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			cert.IPAddresses = append(cert.IPAddresses, ip)
		} else {
			cert.DNSNames = append(cert.DNSNames, host)
		}
	}
	der, err := x509.CreateCertificate(rand.Reader, cert, a.cert, key.Public(), a.key)
	Must(a.t, err)
	if a.Version1 {
		der = a.dropVersion(der)
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	Must(a.t, err)
	return Pair{encode("CERTIFICATE", der), encode("PRIVATE KEY", keyDER)}
}

func (a *Authority) dropVersion(der []byte) []byte {
	var cert struct {
		Signed, Algorithm asn1.RawValue
		Signature         asn1.BitString
	}
	_, err := asn1.Unmarshal(der, &cert)
	Must(a.t, err)
	afterVersion, err := asn1.Unmarshal(cert.Signed.Bytes, new(asn1.RawValue))
	Must(a.t, err)
	cert.Signed.FullBytes, err = asn1.Marshal(asn1.RawValue{
		Tag: asn1.TagSequence, IsCompound: true, Bytes: afterVersion,
	})
	Must(a.t, err)
	digest := sha256.Sum256(cert.Signed.FullBytes)
	signature, err := ecdsa.SignASN1(rand.Reader, a.key, digest[:])
	Must(a.t, err)
	cert.Signature = asn1.BitString{Bytes: signature, BitLength: 8 * len(signature)}
	der, err = asn1.Marshal(cert)
	Must(a.t, err)
	return der
}

// Serve returns the TLS settings of a server with this name, which also trusts the authority for clients' certificates.
func (a *Authority) Serve(commonName string, hosts ...string) *tls.Config {
	a.t.Helper()
	pair := a.Issue(commonName, hosts...)
	cert, err := tls.X509KeyPair([]byte(pair.Cert), []byte(pair.Key))
	Must(a.t, err)
	config := &tls.Config{Certificates: []tls.Certificate{cert}, ClientCAs: x509.NewCertPool()}
	config.ClientCAs.AppendCertsFromPEM([]byte(a.PEM))
	return config
}

func template(commonName string) *x509.Certificate {
	return &x509.Certificate{
		Subject: pkix.Name{CommonName: commonName}, NotBefore: time.Now().Add(-time.Hour),
		NotAfter: time.Now().Add(24 * time.Hour),
	}
}

func newKey(t testing.TB) *ecdsa.PrivateKey {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	Must(t, err)
	return key
}

func encode(kind string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
}
