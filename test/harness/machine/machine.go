// Package machine acts on a Linux machine: this one, or a lab guest through its agent.
// Only Run, Shell and Start make a process, which is slow in an emulated guest.
package machine

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/rpc"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	callPort   = "7000"
	socketPort = "7001"

	// callLimit turns a hung mount or a frozen guest into an error that names the operation.
	callLimit = 3 * time.Minute
)

// A Machine is safe for concurrent use, and stays valid when its guest reboots.
type Machine struct {
	addr string

	mu     sync.Mutex
	client *rpc.Client
}

// Local is the machine that the test runs on.
var Local = &Machine{}

// At returns the machine whose agent listens on the IP address, or Local for an empty one.
func At(addr string) *Machine {
	if addr == "" {
		return Local
	}
	return &Machine{addr: addr}
}

// Addr is the argument to At that gives this machine.
func (m *Machine) Addr() string { return m.addr }

// Disconnect fails the calls in flight. A machine that lost power cannot do so itself.
func (m *Machine) Disconnect() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.client != nil {
		_ = m.client.Close()
		m.client = nil
	}
}

// Dial connects to a unix socket on the machine.
func (m *Machine) Dial(path string) (net.Conn, error) {
	if m == Local {
		return net.Dial("unix", path)
	}
	conn, err := m.dialAgent(socketPort)
	if err != nil {
		return nil, err
	}
	var address socketAddress
	copy(address[:], path)
	if _, err := conn.Write(address[:]); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// socketAddress opens a connection to socketPort. It is padded with zeros, like sockaddr_un.
type socketAddress [108]byte

func (m *Machine) dialAgent(port string) (net.Conn, error) {
	return net.DialTimeout("tcp", net.JoinHostPort(m.addr, port), 10*time.Second)
}

// An operation runs where the machine is. It and its result travel as gob.
type operation[R any] interface{ run() (R, error) }

// A Call carries an operation to the agent. It is exported for net/rpc.
type Call struct{ Task task }

// A Reply carries a result back. It is exported for net/rpc.
type Reply struct {
	Value any
	Err   string
	Errno syscall.Errno
}

type task interface{ reply() Reply }

// taskOf hides an operation's result type, so that one RPC method serves them all.
type taskOf[O operation[R], R any] struct{ Operation O }

func (t taskOf[O, R]) reply() Reply {
	value, err := t.Operation.run()
	reply := Reply{Value: value}
	if err != nil {
		reply.Err = err.Error()
		errors.As(err, &reply.Errno)
	}
	return reply
}

// define makes an operation known to both ends, and returns the function that calls it.
func define[O operation[R], R any]() func(*Machine, O) (R, error) {
	var result R
	gob.Register(taskOf[O, R]{})
	gob.Register(result)
	return func(m *Machine, op O) (R, error) {
		done := make(chan Reply, 1)
		go func() { done <- m.perform(taskOf[O, R]{op}) }()
		select {
		case reply := <-done:
			value, _ := reply.Value.(R)
			if reply.Err != "" {
				return value, remoteError{reply.Err, reply.Errno}
			}
			return value, nil
		case <-time.After(callLimit):
			return result, fmt.Errorf("%T %.200v: no answer in %v", op, op, callLimit)
		}
	}
}

func (m *Machine) perform(t task) Reply {
	if m == Local {
		return t.reply()
	}
	var reply Reply
	client, err := m.connect()
	if err == nil {
		err = client.Call("agent.Perform", Call{t}, &reply)
	}
	if errors.Is(err, rpc.ErrShutdown) { // The connection broke, as a long freeze can make it.
		m.Disconnect()
	}
	if err != nil {
		return Reply{Err: fmt.Sprintf("agent at %s: %v", m.addr, err)}
	}
	return reply
}

func (m *Machine) connect() (*rpc.Client, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.client == nil {
		conn, err := m.dialAgent(callPort)
		if err != nil {
			return nil, err
		}
		m.client = rpc.NewClient(conn)
	}
	return m.client, nil
}

// remoteError keeps the errno, so that errors.Is(err, fs.ErrNotExist) works from afar.
type remoteError struct {
	text  string
	errno syscall.Errno
}

func (e remoteError) Error() string { return e.text }
func (e remoteError) Unwrap() error { return e.errno }

type agent struct{}

// Perform is the agent's one RPC method.
func (agent) Perform(call Call, reply *Reply) error {
	*reply = call.Task.reply()
	return nil
}

// Serve is the agent. It obeys anyone who can reach addr, so that must be a private network.
func Serve(addr string) error {
	server := rpc.NewServer()
	if err := server.RegisterName("agent", agent{}); err != nil {
		return err
	}
	sockets, err := net.Listen("tcp", net.JoinHostPort(addr, socketPort))
	if err != nil {
		return err
	}
	calls, err := net.Listen("tcp", net.JoinHostPort(addr, callPort))
	if err != nil {
		return err
	}
	go server.Accept(calls)
	for {
		conn, err := sockets.Accept()
		if err != nil {
			return err
		}
		go forward(conn)
	}
}

func forward(conn net.Conn) {
	defer conn.Close()
	var address socketAddress
	if _, err := io.ReadFull(conn, address[:]); err != nil {
		log.Print(err)
		return
	}
	socket, err := net.Dial("unix", unix.ByteSliceToString(address[:]))
	if err != nil {
		return // The caller sees the connection close, as when a server is not up yet.
	}
	go func() {
		defer socket.Close()
		_, _ = io.Copy(socket, conn)
	}()
	_, _ = io.Copy(conn, socket)
}
