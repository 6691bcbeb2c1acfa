package scaleio

import (
	"context"
	"fmt"
	"net/http"
	"slices"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/rest"
)

// maxSessions bounds what rotated passwords leave behind.
const maxSessions = 16

// gateway keeps one session for each account, since an array allows few.
type gateway struct {
	client *rest.Client
	system string

	turn     flight.Slots // guards sessions, and is held while logging in
	sessions map[account]*session
}

type account struct{ username, password string }

type session struct {
	authorization string
	systemID      string
	// accessModes means that the array has read-only mappings and snapshots, which came with 3.5.
	accessModes bool
}

func newGateway(client *rest.Client, system string) *gateway {
	return &gateway{client: client, system: system, turn: flight.NewSlots(1, "a login to "+client.URL), sessions: map[account]*session{}}
}

// api is the gateway as one request's credentials reach it.
type api struct {
	*gateway
	secrets backends.Secrets
}

func (g *gateway) as(secrets backends.Secrets) api { return api{g, secrets} }

func (a api) get(ctx context.Context, path string, result any) error {
	return a.call(ctx, rest.Request{Method: http.MethodGet, Path: path}, result)
}

func (a api) post(ctx context.Context, path string, body, result any) error {
	return a.call(ctx, rest.Request{Method: http.MethodPost, Path: path, Body: body}, result)
}

// call sends a request, and once more in a new session if the first has expired.
func (a api) call(ctx context.Context, req rest.Request, result any) error {
	var expired *session
	for {
		current, err := a.sessionOtherThan(ctx, expired)
		if err != nil {
			return err
		}
		req.Authorization, req.Secrets = current.authorization, a.secrets
		reply, err := a.client.Do(ctx, req)
		if err != nil {
			return err
		}
		if expired != nil || (reply.Status != http.StatusUnauthorized && reply.Status != http.StatusForbidden) {
			return reply.Into(result, readRefusal)
		}
		expired = current
	}
}

func (a api) session(ctx context.Context) (*session, error) { return a.sessionOtherThan(ctx, nil) }

func (a api) sessionOtherThan(ctx context.Context, expired *session) (current *session, err error) {
	who := account{a.secrets["username"], a.secrets["password"]}
	if who.username == "" || who.password == "" {
		return nil, fault.Denied.Errorf("the gateway needs a secret with the keys username and password; set the store's secretDir, or name one in the StorageClass")
	}
	err = a.turn.Do(ctx, func() (err error) {
		if current = a.sessions[who]; current != nil && current != expired {
			return nil
		}
		delete(a.sessions, who)
		if current, err = a.login(ctx, who); err != nil {
			return fmt.Errorf("log in: %w", err)
		}
		if len(a.sessions) == maxSessions {
			clear(a.sessions)
		}
		a.sessions[who] = current
		return nil
	})
	return current, err
}

// login follows the one sequence that every version serves. It also finds the system,
// so that no "not found" is ever believed from the wrong array.
func (a api) login(ctx context.Context, who account) (*session, error) {
	var token, version string
	if err := a.getWith(ctx, rest.Basic(who.username, who.password), "/api/login", &token); err != nil {
		return nil, err
	}
	fresh := &session{authorization: rest.Basic("", token)}
	if err := a.getWith(ctx, fresh.authorization, "/api/version", &version); err != nil {
		return nil, err
	}
	var major, minor int
	if n, _ := fmt.Sscanf(version, "%d.%d", &major, &minor); n == 0 {
		return nil, fault.Precondition.Errorf("%s does not give its version as a number; check the store's gateway", a.client.URL)
	}
	if major >= 4 {
		fresh.authorization = rest.Bearer(token)
	}
	fresh.accessModes = slices.Compare([]int{major, minor}, []int{3, 5}) >= 0

	var systems []object
	if err := a.getWith(ctx, fresh.authorization, "/api/types/System/instances", &systems); err != nil {
		return nil, err
	}
	system, err := pick(systems, "system", a.system)
	fresh.systemID = system.ID
	return fresh, err
}

func (a api) getWith(ctx context.Context, authorization, path string, result any) error {
	reply, err := a.client.Do(ctx, rest.Request{Method: http.MethodGet, Path: path, Authorization: authorization, Secrets: a.secrets})
	if err != nil {
		return err
	}
	return reply.Into(result, readRefusal)
}
