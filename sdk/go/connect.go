// Package elastrain connects to an Elastrain cluster. The clients and messages are in gen/elastrain/v1.
package elastrain

import (
	"context"
	"crypto/tls"
	"fmt"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
)

const maxMessageBytes = 64 << 20

// Login says where a cluster is, and who calls it.
type Login struct {
	// Address is the job manager's HOST:PORT.
	Address string
	Token   string
	// CAFile turns TLS on, and trusts only the certificate authority in this PEM file.
	CAFile string
	// TLS turns TLS on, and trusts the system's authorities.
	TLS bool
}

// Connect returns a connection whose every call carries the token. The caller closes it.
func Connect(login Login) (*grpc.ClientConn, error) {
	security := grpc.WithInsecure()
	if login.CAFile != "" {
		trusted, err := credentials.NewClientTLSFromFile(login.CAFile, "")
		if err != nil {
			return nil, fmt.Errorf("reading the CA file %s: %w", login.CAFile, err)
		}
		security = grpc.WithTransportCredentials(trusted)
	} else if login.TLS {
		security = grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{}))
	}
	return grpc.Dial(
		login.Address,
		security,
		grpc.WithNoProxy(),
		grpc.WithPerRPCCredentials(bearer(login.Token)),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageBytes)),
	)
}

type bearer string

func (token bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(token)}, nil
}

func (bearer) RequireTransportSecurity() bool { return false }
