package peers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/driver/config"
)

const (
	// AsksAtOnce bounds a call that goes to every node.
	AsksAtOnce = 64
	// copyWindow is how much of a copy may be on its way. It fills 10 Gbit/s at a round trip of 3 ms.
	copyWindow = 4 << 20
)

// Pull returns a volume or snapshot of another node, as a stream of package transfer.
// It needs a ticket, unless the servers have no controller. Then it asks them all.
func (p *Peers) Pull(ctx context.Context, id string, ticket *Ticket) (_ io.ReadCloser, err error) {
	if p.mode == config.ModeAll {
		ticket = &Ticket{}
		if ticket.Address, err = p.find(ctx, id); err != nil {
			return nil, err
		}
	} else if ticket == nil || ticket.Address == "" {
		return nil, fault.NotFound.Errorf("it is not on this node, and the controller named no other")
	}
	conn, err := p.dial(ticket.Address,
		grpc.WithStaticStreamWindowSize(copyWindow), grpc.WithStaticConnWindowSize(copyWindow))
	if err != nil {
		return nil, fault.Unavailable.Errorf("%w", err)
	}
	d := &download{conn: conn}
	d.Reader = newChunks(d)
	err = d.watched(func() (err error) {
		if d.ClientStream, err = open(ctx, conn, readMethod, request{ID: id, Token: ticket.Token}); err != nil {
			return unreachable(err)
		}
		_, err = receiveAnswer(d.ClientStream)
		return err
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("the peer %s: %w", ticket.Address, err), d.Close())
	}
	return d, nil
}

// find asks every peer. Only the node that made an id can say that it is gone.
func (p *Peers) find(ctx context.Context, id string) (peer string, err error) {
	if _, err := p.identity(); err != nil {
		return "", err
	}
	hosts, silence := p.resolve(ctx)
	asking, found := context.WithCancel(ctx)
	defer found()
	var mu sync.Mutex
	var refusal error
	var asks errgroup.Group
	asks.SetLimit(AsksAtOnce)
	for _, host := range hosts {
		asks.Go(func() error {
			conn, err := p.dial(host)
			if err == nil {
				defer conn.Close()
				_, err = ask(asking, conn, findMethod, id)
			}
			mu.Lock()
			defer mu.Unlock()
			switch kind := fault.Of(err); {
			case err == nil:
				peer = host
				found()
			case kind == fault.Unavailable:
				silence = cmp.Or(silence, fmt.Errorf("the peer %s: %w", host, err))
			case kind != fault.Elsewhere:
				refusal = fmt.Errorf("the peer %s: %w", host, err)
			}
			return nil
		})
	}
	_ = asks.Wait()
	switch {
	case peer != "":
		return peer, nil
	case refusal != nil:
		return "", refusal
	}
	err = fault.Unavailable.Errorf("the node that has its source is not among the peers that answered "+
		"(%d were asked); check that Hawser runs there", len(hosts))
	return "", errors.Join(err, silence)
}

// download is the reading end of a copy, which has a connection of its own.
type download struct {
	io.Reader
	grpc.ClientStream
	conn *grpc.ClientConn
}

func (d *download) RecvMsg(message any) error {
	return d.watched(func() error { return d.ClientStream.RecvMsg(message) })
}

// watched ends a wait for a peer that has hung.
func (d *download) watched(wait func() error) error {
	watch := time.AfterFunc(stallLimit, func() { _ = d.Close() })
	err := wait()
	if !watch.Stop() {
		return fault.Unavailable.Errorf("the source's node sent nothing for %v", stallLimit)
	}
	return err
}

func (d *download) Close() error {
	_ = d.conn.Close() // which fails only when it is repeated
	return nil
}
