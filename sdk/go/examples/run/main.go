// Runs a command on a cluster, prints its log, and exits with 0 if it succeeds.
//
//	ELASTRAIN_ADDRESS=head:7410 ELASTRAIN_TOKEN=... [ELASTRAIN_CA_FILE=ca.pem] go run ./examples/run nvidia-smi
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"elastrain"
	pb "elastrain/gen/elastrain/v1"
)

func main() {
	if err := run(context.Background(), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(ctx context.Context, command []string) error {
	connection, err := elastrain.Connect(elastrain.Login{
		Address: os.Getenv("ELASTRAIN_ADDRESS"),
		Token:   os.Getenv("ELASTRAIN_TOKEN"),
		CAFile:  os.Getenv("ELASTRAIN_CA_FILE"),
	})
	if err != nil {
		return err
	}
	defer connection.Close()
	jobs := pb.NewJobServiceClient(connection)

	job, err := jobs.CreateJob(ctx, &pb.CreateJobRequest{Job: &pb.Job{Spec: &pb.JobSpec{Argv: command}}})
	if err != nil {
		return err
	}
	log, err := jobs.ReadLog(ctx, &pb.ReadLogRequest{Name: job.Name, Follow: true})
	if err != nil {
		return err
	}
	for {
		chunk, err := log.Recv()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		os.Stdout.Write(chunk.Data)
	}

	if job, err = jobs.GetJob(ctx, &pb.GetJobRequest{Name: job.Name}); err != nil {
		return err
	}
	if job.State != pb.Job_STATE_SUCCEEDED {
		return fmt.Errorf("job %s: %s", job.Id, job.Reason)
	}
	return nil
}
