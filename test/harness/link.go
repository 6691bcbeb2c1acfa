package harness

import (
	"context"
	"errors"
	"math"
	"net"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// A Link is the network path to one node's port: a TCP proxy that a test can cut and mend.
// The controller's connection goes through it, and so do other nodes that copy from this one.
type Link struct {
	address, node string

	mu sync.Mutex
	// listener is nil while the link refuses.
	listener *net.TCPListener
	conns    map[net.Conn]bool
	paused   bool
	vanished bool
	changed  *sync.Cond
}

func newLink(t testing.TB, node string) *Link {
	t.Helper()
	l := &Link{address: FreeAddress(), node: node, conns: map[net.Conn]bool{}}
	l.changed = sync.NewCond(&l.mu)
	l.Mend(t)
	t.Cleanup(l.Refuse)
	return l
}

// Refuse closes every connection and refuses new ones, as a host does whose server has died.
func (l *Link) Refuse() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.listener != nil {
		_ = l.listener.Close()
		l.listener = nil
	}
	for conn := range l.conns {
		_ = conn.Close()
	}
	clear(l.conns)
	l.pause(false)
}

// Swallow passes nothing on in either direction, not even the end of a connection, as a broken network does.
// What was sent meanwhile arrives after Mend, as TCP's retransmissions would.
func (l *Link) Swallow() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pause(true)
}

// Vanish is Swallow, and also leaves new connections unanswered, as a host does that has lost power.
func (l *Link) Vanish(t testing.TB) {
	t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pause(true)
	l.filter(t, 0)
}

// filter has the listener keep this many bytes of each packet. The caller holds the lock.
func (l *Link) filter(t testing.TB, keep uint32) {
	t.Helper()
	socket, err := l.listener.SyscallConn()
	Must(t, err)
	program := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: keep}}
	Must(t, socket.Control(func(fd uintptr) {
		err = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &program)
	}))
	Must(t, err)
	l.vanished = keep == 0
}

// Mend undoes Refuse, Swallow and Vanish.
func (l *Link) Mend(t testing.TB) {
	t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pause(false)
	if l.listener == nil {
		var config net.ListenConfig
		config.SetMultipathTCP(false) // such a socket takes no filter
		listener, err := config.Listen(context.Background(), "tcp", l.address)
		Must(t, err)
		l.listener, _ = listener.(*net.TCPListener)
		go l.accept(l.listener)
	} else if l.vanished {
		l.filter(t, math.MaxUint32)
	}
}

// pause holds bytes back, or lets them pass. The caller holds the lock.
func (l *Link) pause(paused bool) {
	l.paused = paused
	l.changed.Broadcast()
}

func (l *Link) awaitOpen() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.paused {
		l.changed.Wait()
	}
}

func (l *Link) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err == nil {
			go l.carry(listener, conn)
		}
	}
}

func (l *Link) carry(listener net.Listener, caller net.Conn) {
	defer l.drop(caller)
	if !l.keep(listener, caller) {
		return
	}
	l.awaitOpen()
	node, err := net.Dial("tcp", l.node)
	if err != nil {
		return
	}
	defer l.drop(node)
	if l.keep(listener, node) {
		go l.pass(caller, node)
		l.pass(node, caller)
	}
}

// keep notes a connection for Refuse to close. It returns false if Refuse came first.
func (l *Link) keep(listener net.Listener, conn net.Conn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns[conn] = true
	return l.listener == listener
}

func (l *Link) drop(conn net.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.conns, conn)
	_ = conn.Close()
}

func (l *Link) pass(to, from net.Conn) {
	defer to.Close()
	buffer := make([]byte, 64*KiB)
	for {
		n, readErr := from.Read(buffer)
		l.awaitOpen()
		if _, err := to.Write(buffer[:n]); err != nil || readErr != nil {
			return
		}
	}
}
