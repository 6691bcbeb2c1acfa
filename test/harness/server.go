package harness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/hawser-csi/hawser/test/harness/machine"
)

// A Host says where and how one server runs. The zero Host is this machine.
type Host struct {
	Machine *machine.Machine
	// Name is the server's --node-id: node1, node2 and so on unless given.
	Name string
	// Folder is the server's in the test's directory, for a test that starts several deployments.
	Folder string
	// Config replaces the Setup's for this server.
	Config string
	// Env and Args are added to the server's.
	Env, Args []string
	// Wrapper is a command that is given the server's command line, and becomes it.
	Wrapper []string
	// Listen is the port of a node of a Channel: a free one unless given.
	Listen string
	// NoCertificate starts a node of a Channel with an empty secretDir.
	NoCertificate bool

	// PowerOff and PowerOn make a reboot. On this machine they are optional: the harness kills the
	// server and removes its mounts, and detaches the test's loop devices unless PowerOn is given.
	PowerOff, PowerOn func() error
}

// A Server is a `hawser serve` process. Its clients make one attempt at each call.
type Server struct {
	Host
	csi.IdentityClient
	csi.ControllerClient
	csi.GroupControllerClient
	csi.SnapshotMetadataClient
	csi.NodeClient

	// Dir holds the server's files and its staging and target paths.
	Dir, StateDir, Socket string
	// ConfigFile is empty if the server has none.
	ConfigFile string
	// NodeID and Topology are from NodeGetInfo.
	NodeID   string
	Topology *csi.Topology
	// Address is where the controller dials a node of a Channel.
	Address string
	// Link is nil unless the Channel is Cuttable.
	Link *Link

	driver *Driver
	mode   string
	conn   *grpc.ClientConn
	off    bool

	mu      sync.Mutex
	process *machine.Process
	links   []net.Conn
}

func (d *Driver) newServer(t testing.TB, host Host, name, mode string) *Server {
	t.Helper()
	host.Machine, host.Name = cmp.Or(host.Machine, machine.Local), cmp.Or(host.Name, name)
	host.Config = cmp.Or(host.Config, d.Setup.Config)
	s := &Server{Host: host, driver: d, mode: mode, Dir: filepath.Join(d.dir, cmp.Or(host.Folder, name))}
	s.StateDir, s.Socket = filepath.Join(s.Dir, "state"), filepath.Join(s.Dir, "csi.sock")
	Must(t, s.Machine.MkdirAll(s.Dir))

	var err error
	s.conn, err = grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(s.dial),
		grpc.WithUnaryInterceptor(d.noteErrors),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 1.5, MaxDelay: 300 * time.Millisecond},
			MinConnectTimeout: patience,
		}))
	Must(t, err)
	s.IdentityClient, s.NodeClient = csi.NewIdentityClient(s.conn), csi.NewNodeClient(s.conn)
	s.ControllerClient, s.GroupControllerClient = csi.NewControllerClient(s.conn), csi.NewGroupControllerClient(s.conn)
	s.SnapshotMetadataClient = csi.NewSnapshotMetadataClient(s.conn)
	return s
}

// dial keeps each connection, because a power cut closes none.
func (s *Server) dial(context.Context, string) (net.Conn, error) {
	link, err := s.Machine.Dial(s.Socket)
	if err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.links = append(s.links, link)
	}
	return link, err
}

// forget returns the process, if there is one, and counts the server as stopped.
func (s *Server) forget() *machine.Process {
	s.mu.Lock()
	defer s.mu.Unlock()
	process := s.process
	s.process = nil
	return process
}

func (s *Server) hangUp() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, link := range s.links {
		_ = link.Close()
	}
	s.links = nil
}

// Process returns the server's process, or nil if it is stopped.
func (s *Server) Process() *machine.Process {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.process
}

// Hawser runs another hawser command where the server runs, and returns its standard output.
func (s *Server) Hawser(args ...string) (string, error) { return s.Machine.Exec(s.command(args)) }

func (s *Server) command(args []string) machine.Command {
	return machine.Command{
		Args: slices.Concat(s.Wrapper, []string{s.driver.binary}, args),
		Env:  append([]string{"GORACE=halt_on_error=1 atexit_sleep_ms=0", "TMPDIR=" + s.Dir}, s.Env...),
	}
}

// Start starts a stopped server, with its Config, Env and Args as they are now, and waits until it answers.
func (s *Server) Start(t testing.TB) {
	t.Helper()
	s.launch(t)
	s.await(t)
}

func (s *Server) launch(t testing.TB) {
	t.Helper()
	args := []string{"serve", "--endpoint", "unix://" + s.Socket, "--state-dir", s.StateDir, "--node-id", s.Name, "--mode", s.mode, "--v", "10"}
	if config := s.Render(s.Config); config != "" {
		s.ConfigFile = filepath.Join(s.Dir, "config.yaml")
		Must(t, s.Machine.WriteFile(s.ConfigFile, []byte(config), 0o600))
		args = append(args, "--config", s.ConfigFile)
	}
	process, err := s.Machine.Start(s.command(append(args, s.Args...)), s.logPath())
	Must(t, err)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.process = process
}

func (s *Server) await(t testing.TB) {
	t.Helper()
	Eventually(t, func() error {
		if status, err := s.Process().Status(); status != "" || err != nil {
			s.forget()
			t.Fatalf("%s did not start: %s", s.Name, cmp.Or(status, fmt.Sprint(err)))
		}
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_, err := s.GetPluginInfo(ctx, &csi.GetPluginInfoRequest{}, grpc.WaitForReady(true))
		return err
	})
	if s.mode != "controller" && s.NodeID == "" {
		info, err := Retry(context.Background(), s.NodeGetInfo, &csi.NodeGetInfoRequest{})
		Must(t, err)
		s.NodeID, s.Topology = info.GetNodeId(), info.GetAccessibleTopology()
	}
}

// Kill kills the server and every program that it started. The test fails if it had ended by itself.
func (s *Server) Kill(t testing.TB) {
	t.Helper()
	if process := s.forget(); process != nil {
		if status, _ := process.Status(); status != "" {
			t.Errorf("%s had ended by itself: %s", s.Name, status)
		}
		_, err := process.Kill()
		Must(t, err)
		s.hangUp()
	}
}

// Restart kills the server and starts it again.
func (s *Server) Restart(t testing.TB) {
	t.Helper()
	s.Kill(t)
	s.Start(t)
}

// Stop sends SIGTERM. The test fails unless the server exits with 0 and leaves no process.
func (s *Server) Stop(t testing.TB) {
	t.Helper()
	if process := s.Process(); process != nil {
		if err := process.Signal(syscall.SIGTERM); err != nil {
			t.Errorf("stopping %s: %v", s.Name, err)
		}
		s.AwaitExit(t, "exit status 0")
	}
}

// AwaitExit fails the test unless a server that was sent a signal ends with this status and leaves no process.
func (s *Server) AwaitExit(t testing.TB, want string) {
	t.Helper()
	process := s.forget()
	var status string
	err := poll(patience, func() (err error) {
		if status, err = process.Status(); status == "" && err == nil {
			return errors.New("it is still running")
		}
		return nil
	})
	if err != nil || status != want {
		t.Errorf("stopping %s: status %q, error %v", s.Name, status, err)
	}
	if left, err := process.Kill(); len(left) > 0 || err != nil {
		t.Errorf("%s left processes %q, error %v", s.Name, left, err)
	}
	s.hangUp()
}

func (s *Server) logPath() string { return filepath.Join(s.Dir, "log") }

// Log returns what the server has printed, over all its starts, at top verbosity.
func (s *Server) Log() string {
	text, err := s.Machine.ReadFile(s.logPath())
	if err != nil {
		return err.Error()
	}
	return string(text)
}

func (s *Server) showLog(t testing.TB) {
	const shown = 60
	lines := strings.Split(s.Log(), "\n")
	t.Logf("end of the log of %s:\n%s", s.Name, strings.Join(lines[max(0, len(lines)-shown):], "\n"))
}

// PID returns the process id of a server on this machine, by asking its socket who is listening.
func (s *Server) PID(t testing.TB) string {
	t.Helper()
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	Must(t, err)
	defer unix.Close(socket)
	Must(t, unix.Connect(socket, &unix.SockaddrUnix{Name: s.Socket}))
	peer, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	Must(t, err)
	return strconv.Itoa(int(peer.Pid))
}
