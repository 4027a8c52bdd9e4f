module elastrain

go 1.19

// The oldest versions that the tests build against. A program that requires newer ones gets those.
require (
	google.golang.org/grpc v1.33.3
	google.golang.org/protobuf v1.28.1
)
