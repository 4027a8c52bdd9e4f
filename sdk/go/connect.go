// Package elastrain connects to an Elastrain cluster. The clients and messages are in gen/elastrain/v1.
package elastrain

import (
	"context"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
)

const (
	maxMessageBytes = 64 << 20
	serverName      = "elastrain" // in every job manager's certificate, whatever its address
	certificateMark = "MI"        // how any certificate begins in base64
)

// Login says where a cluster is, and who calls it.
type Login struct {
	// Address is the job manager's HOST:PORT.
	Address string
	// Token is SECRET~AUTHORITY on a cluster with TLS, which turns TLS on and trusts only that authority.
	Token string
	// CAFile does the same with the authority in a PEM file, for a token that carries none.
	CAFile string
}

// Connect returns a connection whose every call carries the token. The caller closes it.
func Connect(login Login) (*grpc.ClientConn, error) {
	secret, rest, carriesAuthority := strings.Cut(strings.TrimSpace(login.Token), "~"+certificateMark)
	var trusted credentials.TransportCredentials
	var err error
	if carriesAuthority {
		trusted, err = trusting(certificateMark + rest)
	} else if login.CAFile != "" {
		trusted, err = credentials.NewClientTLSFromFile(login.CAFile, serverName)
	}
	if err != nil {
		return nil, err
	}
	security := grpc.WithInsecure()
	if trusted != nil {
		security = grpc.WithTransportCredentials(trusted)
	}
	return grpc.Dial(
		login.Address,
		security,
		grpc.WithNoProxy(),
		grpc.WithPerRPCCredentials(bearer(secret)),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageBytes)),
	)
}

func trusting(encoded string) (credentials.TransportCredentials, error) {
	der, _ := base64.RawURLEncoding.DecodeString(encoded) // what does not decode does not parse either
	authority, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, errors.New("the token is cut short or damaged; copy all of it again")
	}
	pool := x509.NewCertPool()
	pool.AddCert(authority)
	return credentials.NewClientTLSFromCert(pool, serverName), nil
}

type bearer string

func (secret bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(secret)}, nil
}

func (bearer) RequireTransportSecurity() bool { return false }
