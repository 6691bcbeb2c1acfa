package server

import (
	"context"
	"sync"
	"time"

	"github.com/hawser-csi/hawser/internal/base/poll"
)

// calls is the set of calls whose work has not ended.
type calls struct {
	mu      sync.Mutex
	running map[*call]bool
}

func (s *calls) add(c *call) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running == nil {
		s.running = map[*call]bool{}
	}
	s.running[c] = true
}

func (s *calls) remove(c *call) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.running, c)
}

func (s *calls) census() (count int, oldest time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.running {
		oldest = max(oldest, time.Since(c.began))
	}
	return len(s.running), oldest
}

// awaitIdle reports whether all work ended within the limit.
func (s *calls) awaitIdle(limit time.Duration) bool {
	return poll.Until(context.Background(), limit, "calls to end", func() (bool, error) {
		count, _ := s.census()
		return count == 0, nil
	}) == nil
}

func (s *calls) cancelAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.running {
		c.cancel()
	}
}
