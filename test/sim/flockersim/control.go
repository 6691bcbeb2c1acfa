package flockersim

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"

	"github.com/hawser-csi/hawser/test/sim"
)

const (
	minSize     = 64 << 20
	defaultSize = 75 << 30
)

var version4 = regexp.MustCompile(`^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$`)

func refuse(status int, description string) sim.Answer {
	return sim.Answer{Status: status, Body: sim.Object{"description": description}}
}

// malformed fails the test over a request that breaks the schema.
func (c *Cluster) malformed(req any) sim.Answer {
	err := fmt.Errorf("%+v breaks the schema", req)
	c.Check(err)
	return sim.Answer{Status: http.StatusBadRequest, Body: sim.Object{
		"description": "The provided JSON doesn't match the required schema.", "errors": []string{err.Error()},
	}}
}

func (c *Cluster) routes() http.Handler {
	mux := http.NewServeMux()
	get := func(path string, answer func() any) {
		mux.Handle("GET /v1"+path, sim.Handle(c.Server, func(*http.Request, sim.None) sim.Answer {
			return sim.OK(answer())
		}))
	}
	get("/version", func() any { return sim.Object{"flocker": "1.15.0"} })
	get("/state/nodes", c.listNodes)
	get("/state/datasets", c.listState)
	get("/configuration/datasets", c.listDatasets)
	get("/configuration/leases", c.listLeases)
	mux.Handle("GET /v1/state/nodes/by_era/{era}", sim.Handle(c.Server, c.nodeByEra))
	mux.Handle("POST /v1/configuration/datasets", sim.Handle(c.Server, c.create))
	mux.Handle("POST /v1/configuration/datasets/{id}", sim.Handle(c.Server, c.move))
	mux.Handle("DELETE /v1/configuration/datasets/{id}", sim.Handle(c.Server, c.remove))
	mux.Handle("POST /v1/configuration/leases", sim.Handle(c.Server, c.acquire))
	mux.Handle("DELETE /v1/configuration/leases/{id}", sim.Handle(c.Server, c.release))
	return mux
}

func (c *Cluster) listNodes() any {
	list := []sim.Object{}
	for _, n := range c.nodes {
		list = append(list, sim.Object{"uuid": n.uuid, "host": n.host})
	}
	return list
}

func (c *Cluster) nodeByEra(r *http.Request, _ sim.None) sim.Answer {
	if i := slices.IndexFunc(c.nodes, func(n *node) bool { return n.era == r.PathValue("era") }); i >= 0 {
		return sim.OK(sim.Object{"uuid": c.nodes[i].uuid})
	}
	return refuse(http.StatusNotFound, "No node found with given era.")
}

func (c *Cluster) listState() any {
	list := []sim.Object{}
	for _, d := range c.datasets {
		entry := sim.Object{"dataset_id": d.id, "maximum_size": d.size}
		if c.seenMounted(d) {
			entry["primary"], entry["path"] = d.mountedOn.uuid, d.path()
		}
		if d.disk != nil {
			list = append(list, entry)
		}
	}
	return list
}

func (d *dataset) show() sim.Object {
	return sim.Object{
		"dataset_id": d.id, "primary": d.primary, "deleted": d.deleted, "metadata": d.metadata, "maximum_size": d.size,
	}
}

func (c *Cluster) listDatasets() any {
	list := []sim.Object{}
	for _, d := range c.datasets {
		list = append(list, d.show())
	}
	return list
}

func (c *Cluster) find(id string) *dataset {
	if i := slices.IndexFunc(c.datasets, func(d *dataset) bool { return d.id == id }); i >= 0 {
		return c.datasets[i]
	}
	return nil
}

func (c *Cluster) create(_ *http.Request, req struct {
	ID       string            `json:"dataset_id"`
	Size     int64             `json:"maximum_size"`
	Primary  string            `json:"primary"`
	Metadata map[string]string `json:"metadata"`
}) sim.Answer {
	d := &dataset{
		id: cmp.Or(req.ID, uuid(4, len(c.datasets))), primary: req.Primary, size: cmp.Or(req.Size, defaultSize),
		metadata: req.Metadata,
	}
	valid := version4.MatchString(d.id) && version4.MatchString(d.primary) && d.size >= minSize && d.size%1024 == 0 &&
		len(d.metadata) <= 16
	for key, value := range d.metadata {
		valid = valid && key != "" && len(key) <= 256 && len(value) <= 256
	}
	switch {
	case !valid:
		return c.malformed(req)
	case c.find(d.id) != nil:
		return refuse(http.StatusConflict, "The provided dataset_id is already in use.")
	}
	c.datasets = append(c.datasets, d)
	c.Later(c.converge)
	return sim.Answer{Status: http.StatusCreated, Body: d.show()}
}

// move and remove pay no heed to a lease. The agents do.
func (c *Cluster) move(r *http.Request, req struct {
	Primary string `json:"primary"`
}) sim.Answer {
	d := c.find(r.PathValue("id"))
	switch {
	case !version4.MatchString(req.Primary):
		return c.malformed(req)
	case d == nil:
		return refuse(http.StatusNotFound, "Dataset not found.")
	case d.deleted:
		return refuse(http.StatusMethodNotAllowed, "The dataset has been deleted.")
	}
	d.primary = req.Primary
	c.Later(c.converge)
	return sim.OK(d.show())
}

func (c *Cluster) remove(r *http.Request, _ sim.None) sim.Answer {
	d := c.find(r.PathValue("id"))
	if d == nil {
		return refuse(http.StatusNotFound, "Dataset not found.")
	}
	d.deleted = true
	c.Later(c.converge)
	return sim.OK(d.show())
}

func showLease(id, holder string) sim.Object {
	return sim.Object{"dataset_id": id, "node_uuid": holder, "expires": nil}
}

func (c *Cluster) listLeases() any {
	list := []sim.Object{}
	for id, holder := range c.leases {
		list = append(list, showLease(id, holder))
	}
	return list
}

// acquire takes only leases that never expire: one that did would let go of a volume in use.
func (c *Cluster) acquire(_ *http.Request, req struct {
	Dataset string          `json:"dataset_id"`
	Node    string          `json:"node_uuid"`
	Expires json.RawMessage `json:"expires"`
}) sim.Answer {
	if !version4.MatchString(req.Dataset) || !version4.MatchString(req.Node) || string(req.Expires) != "null" {
		return c.malformed(req)
	}
	switch c.leases[req.Dataset] {
	case req.Node:
		return sim.OK(showLease(req.Dataset, req.Node))
	case "":
		c.leases[req.Dataset] = req.Node
		return sim.Answer{Status: http.StatusCreated, Body: showLease(req.Dataset, req.Node)}
	}
	return refuse(http.StatusConflict, "Lease already held.")
}

func (c *Cluster) release(r *http.Request, _ sim.None) sim.Answer {
	id := r.PathValue("id")
	holder, held := c.leases[id]
	if !held {
		return refuse(http.StatusNotFound, "Lease not found.")
	}
	delete(c.leases, id)
	c.Later(c.converge)
	return sim.OK(showLease(id, holder))
}
