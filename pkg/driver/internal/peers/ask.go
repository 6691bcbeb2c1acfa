package peers

import (
	"context"
	"encoding/json"

	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
)

// Ask calls one of a node's admin methods.
func Ask[A, Q any](ctx context.Context, node *Node, method adminapi.Method, question Q) (answer A, _ error) {
	text, err := json.Marshal(question)
	if err != nil {
		return answer, err
	}
	var reply wrapperspb.BytesValue
	if err := node.Invoke(ctx, method.Path(), wrapperspb.Bytes(text), &reply); err != nil {
		return answer, err
	}
	return answer, json.Unmarshal(reply.GetValue(), &answer)
}
