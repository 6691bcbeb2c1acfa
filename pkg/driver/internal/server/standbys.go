package server

import (
	"google.golang.org/grpc"

	"github.com/hawser-csi/hawser/pkg/driver/internal/placement"
)

// standbyMethods returns the admin methods with which a controller or a node takes its part in placing standbys.
func (d *Driver) standbyMethods() (methods []grpc.MethodDesc) {
	if d.Wants != nil {
		methods = append(methods, answering(placement.AskWants, d.Wants.Answer))
	}
	if d.Router != nil {
		for method, handler := range d.Router.Placer.Handlers() {
			methods = append(methods, answering(method, handler))
		}
	}
	return methods
}
