package peers

import (
	"context"
	"encoding/json"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"

	"github.com/hawser-csi/hawser/internal/data/transfer"
)

// The service's methods. Each is a stream, so that one kind of handler serves them all.
const (
	service = "hawser.v1.Peer"

	watchMethod = "Watch" // takes nothing, and gives beats
	findMethod  = "Find"  // takes a request, and gives an answer
	grantMethod = "Grant" // takes a request, and gives an answer with a token
	readMethod  = "Read"  // takes a request, and gives an answer and then chunks
	pauseMethod = "Pause" // takes a pauseRequest and then steps, and gives a stepDone for each
)

const (
	beatEvery = time.Second
	// silenceLimit is how long a node may send no beat before its calls fail.
	silenceLimit = 4 * time.Second
	// A peer that takes longer than askLimit to answer, or is silent for stallLimit during a copy, is given up.
	askLimit   = 10 * time.Second
	stallLimit = 6 * transfer.BeatEvery
)

// beat shows that a node is alive. Only a stream's first beat names the node.
type beat struct {
	Node string `json:"node,omitempty"`
	// Instance is new at each start. It tells one server with two addresses from two servers with one name.
	Instance string `json:"instance,omitempty"`
	// PausesPods is false in releases whose Staged has only the volumes on devices.
	PausesPods bool `json:"pausesPods,omitempty"`
	// Staged is in the first beat, and in one that is sent at once whenever the node's Staged volumes change.
	Staged []fingerprint `json:"staged,omitzero"`
}

type request struct {
	ID    string `json:"id"`
	Token string `json:"token,omitempty"`
}

// answer carries a failure with its kind, which a gRPC code would lose.
type answer struct {
	Failure *transfer.Failure `json:"failure,omitempty"`
	Token   string            `json:"token,omitempty"`
}

func answerOf(err error) answer {
	if err == nil {
		return answer{}
	}
	return answer{Failure: new(transfer.FailureOf(err))}
}

// codec sends a chunk of a copy, which is a mem.BufferSlice, as it is. Every other message is JSON.
type codec struct{}

func init() { encoding.RegisterCodecV2(codec{}) }

func (codec) Name() string { return "hawser" }

func (codec) Marshal(message any) (mem.BufferSlice, error) {
	if chunk, ok := message.(mem.BufferSlice); ok {
		return chunk, nil
	}
	text, err := json.Marshal(message)
	return mem.BufferSlice{mem.SliceBuffer(text)}, err
}

func (codec) Unmarshal(data mem.BufferSlice, message any) error {
	if chunk, ok := message.(*mem.BufferSlice); ok {
		data.Ref()
		*chunk = data
		return nil
	}
	return json.Unmarshal(data.Materialize(), message)
}

// open starts a call of the service, and sends its first message. The call ends with ctx.
func open[Q any](ctx context.Context, conn *grpc.ClientConn, method string, first Q) (grpc.ClientStream, error) {
	both := &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}
	stream, err := conn.NewStream(ctx, both, "/"+service+"/"+method, grpc.CallContentSubtype(codec{}.Name()))
	if err == nil {
		_ = stream.SendMsg(first) // RecvMsg gives the cause of a failure
	}
	return stream, err
}

// receiveAnswer returns the node's failure as an error of its kind. Any other error is a fault.Unavailable.
func receiveAnswer(stream grpc.ClientStream) (got answer, _ error) {
	if err := stream.RecvMsg(&got); err != nil {
		return got, unreachable(err)
	} else if got.Failure != nil {
		return got, got.Failure.Err()
	}
	return got, nil
}

func ask(ctx context.Context, conn *grpc.ClientConn, method, id string) (answer, error) {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	stream, err := open(ctx, conn, method, request{ID: id})
	if err != nil {
		return answer{}, unreachable(err)
	}
	return receiveAnswer(stream)
}
