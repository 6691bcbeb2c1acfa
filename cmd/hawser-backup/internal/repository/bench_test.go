package repository

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kopia/kopia/repo/blob"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/s3"
)

// program runs the real hawser-backup against a bucket.
type program struct {
	*testing.B
	target      backup.Target
	dir, config string
}

func startProgram(b *testing.B) program {
	address := s3.Start(b).Address
	secrets := harness.SecretDir(b, map[string]string{passphraseKey: "secret", accessKey: s3.AccessKey, secretKey: s3.SecretKey})
	p := program{B: b, dir: b.TempDir(), config: filepath.Join(b.TempDir(), "config.yaml"), target: backup.Target{
		Name: "t", SecretDir: secrets, Host: address, Bucket: s3.Bucket, PlainHTTP: true,
	}}
	const config = `{stores: {disk: {backend: local, path: %s}}, backups: {t: {endpoint: "http://%s", bucket: %s, secretDir: %s}}}`
	harness.Must(b, os.WriteFile(p.config, fmt.Appendf(nil, config, b.TempDir(), address, s3.Bucket, secrets), 0o600))
	b.ReportMetric(0, "ns/op")
	return p
}

func (p program) measure(name string, in io.Reader, out io.Writer, args ...string) {
	cmd := exec.Command(harness.BackupBinary(p), args...)
	cmd.Stdin, cmd.Stdout = in, out
	p.run(name, cmd)
}

// run reports the time, the CPU time and the peak memory of one run, under this name. Linux counts the peak of
// a process's parent as its own too, so this process must stay the smaller.
func (p program) run(name string, cmd *exec.Cmd) {
	cmd.Env, cmd.Stderr = append(cmd.Environ(), "GOGC=", "GOMEMLIMIT="), os.Stderr
	began := time.Now()
	harness.Must(p, cmd.Run())
	if name == "" {
		return
	}
	took, state := time.Since(began).Seconds(), cmd.ProcessState
	cpu, peak := (state.UserTime() + state.SystemTime()).Seconds(), float64(state.SysUsage().(*syscall.Rusage).Maxrss)/1024
	fmt.Printf("%s took %.1f s, %.1f s of CPU and %.0f MiB\n", name, took, cpu, peak) // a benchmark's log comes only at its end
	p.ReportMetric(took, name+"-s")
	p.ReportMetric(cpu, name+"-cpu-s")
	p.ReportMetric(peak, name+"-MiB")
}

func (p program) work(verb backup.Verb, id backup.ID) []string {
	request, _ := json.Marshal(backup.Request{
		Verb: verb, Target: p.target, Dir: p.dir, ID: id, Backup: backup.Backup{ID: id.String(), Created: time.Now()},
	})
	return []string{"work", string(request)}
}

func (p program) ask(name string, verb backup.Verb, id backup.ID, in io.Reader) {
	var out strings.Builder
	p.measure(name, in, &out, p.work(verb, id)...)
	var reply backup.Reply
	if err := json.Unmarshal([]byte(out.String()), &reply); err != nil || reply.Failure != nil {
		p.Fatalf("%s gave %s", verb, &out)
	}
}

func (p program) wantListed(name string, count int, args ...string) {
	var out strings.Builder
	p.measure(name, nil, &out, append([]string{"list", "--config", p.config}, args...)...)
	if whole := strings.Count(out.String(), " ok"); whole != count {
		p.Fatalf("the list has %d whole backups:\n%.1000s", whole, &out)
	}
}

// manyFiles is a stream of small files that all differ. Each edition changes one in a hundred.
func manyFiles(ctx context.Context, directories, each, edition int) io.ReadCloser {
	send := func(to *transfer.Writer) error { // the writer keeps its first failure, and returns it at the end
		_ = to.Begin(transfer.Header{Files: true})
		_ = to.Enter(tree.Entry{Mode: unix.S_IFDIR | 0o700})
		for d := range directories {
			_ = to.Enter(tree.Entry{Name: fmt.Appendf(nil, "directory-%07d", d), Mode: unix.S_IFDIR | 0o700})
			for n := d * each; n < (d+1)*each; n++ {
				data := fmt.Appendf(nil, "%0*d", 40+edition*max(0, 1-n%100), n)
				_ = to.Enter(tree.Entry{
					Name: fmt.Appendf(nil, "file-%07d.dat", n), Mode: unix.S_IFREG | 0o600, Size: int64(len(data)),
					Modified: tree.Time{1e9 + int64(n), int64(n) * 7919 % 1e9},
				})
				_, _ = to.WriteAt(data, 0)
				_ = to.Leave()
			}
			_ = to.Leave()
		}
		return to.Leave()
	}
	return transfer.Pipe(ctx, func(_ context.Context, out io.Writer) error { return transfer.Write(out, send) })
}

var benchFiles = flag.Int("files", 2_000_000, "how many files BenchmarkTwoMillionFiles has, in whole thousands")

func BenchmarkTwoMillionFiles(b *testing.B) {
	files := *benchFiles
	for name, directories := range map[string]int{"ManyDirectories": files / 40, "OneDirectory": 1} {
		b.Run(name, func(b *testing.B) {
			p := startProgram(b)
			for edition, step := range []string{"backup", "later"} {
				id, stream := idOf('a'+rune(edition)), manyFiles(b.Context(), directories, files/directories, edition)
				p.ask("", backup.Prepare, id, nil)
				p.ask(step, backup.Store, id, stream)
				harness.Must(b, stream.Close())
			}
			restored, out := io.Pipe()
			var size counter
			var reader errgroup.Group
			reader.Go(func() error {
				defer restored.Close()
				from, err := transfer.NewReader(restored)
				if err != nil {
					return err
				}
				return from.Tree(dataOf{&size})
			})
			p.measure("restore", nil, out, p.work(backup.Restore, idOf('b'))...)
			if err := reader.Wait(); err != nil || int(size) != 40*files+files/100 {
				b.Fatalf("the restore gave %d bytes, error %v", size, err)
			}
			p.measure("verify", nil, nil, "verify", "--config", p.config, idOf('b').String())
			p.wantListed("list", 2, idOf('a').String(), idOf('b').String()) // with ids, it uses no summary
			p.measure("read-back", nil, nil, "read-back", "--config", p.config, idOf('b').String())
			p.inDirectory().measureMaintenance()
		})
	}
}

// inDirectory copies the repository to a directory, since a bucket's clock cannot be moved.
func (p program) inDirectory() program {
	from, err := NewTarget(p.target, p.dir)
	harness.Must(p, err)
	source, err := from.storage(p.Context(), dirOf(volume))
	harness.Must(p, err)
	p.target = backup.Target{Name: "t", SecretDir: p.target.SecretDir, Path: p.TempDir()}
	to, err := openDirectory(p.target.Path, dirOf(volume), nil)
	harness.Must(p, err)
	harness.Must(p, source.ListBlobs(p.Context(), "", func(found blob.Metadata) error {
		data, err := readText(p.Context(), source, found.BlobID)
		return errors.Join(err, to.PutBlob(p.Context(), found.BlobID, data, blob.PutOptions{}))
	}))
	return p
}

// measureMaintenance has one day join the short packs and merge all of the indexes, and another find all files unused.
func (p program) measureMaintenance() {
	dir := filepath.Join(p.target.Path, dirOf(volume))
	harness.Must(p, os.WriteFile(filepath.Join(dir, "xe2"+blobSuffix), []byte("epoch-marker"), 0o600))
	p.maintain("maintenance", 2*day)
	if merged, _ := filepath.Glob(filepath.Join(dir, "xs0_*")); len(merged) == 0 {
		p.Fatal("no indexes were merged")
	}
	small := manyFiles(p.Context(), 1, 1, 0)
	defer small.Close()
	p.ask("after-maintenance", backup.Store, idOf('c'), small)
	p.ask("", backup.Delete, idOf('a'), nil)
	p.ask("delete", backup.Delete, idOf('b'), nil)
	p.maintain("collection", 4*day)
	p.ask("after-collection", backup.Prepare, idOf('d'), nil)
}

// maintainVariable has the test binary stand in for hawser-backup, whose clock cannot be moved.
const maintainVariable = "HAWSER_TEST_MAINTAIN"

type maintenanceRequest struct {
	Target backup.Target
	Dir    string
	Ahead  time.Duration
}

func (p program) maintain(name string, ahead time.Duration) {
	request, _ := json.Marshal(maintenanceRequest{p.target, p.dir, ahead})
	cmd := exec.Command("/proc/self/exe")
	cmd.Env = append(os.Environ(), maintainVariable+"="+string(request))
	p.run(name, cmd)
}

func maintainAsChild(encoded string) {
	LimitMemory()
	var request maintenanceRequest
	_ = json.Unmarshal([]byte(encoded), &request)
	t, err := NewTarget(request.Target, request.Dir)
	if err == nil {
		t.now = func() time.Time { return time.Now().Add(request.Ahead) }
		t.diskNow = t.now
		err = t.maintain(context.Background(), volume)
	}
	if err != nil {
		panic(err)
	}
}

// The repositories are made here, with the tests' cheap scrypt. Their summaries have the real one.
func BenchmarkListOfAThousandRepositories(b *testing.B) {
	const repositories = 1000
	defer func(cheap int) { scryptCost = cheap }(scryptCost)
	scryptCost = 1 << 16
	p := startProgram(b)
	target, err := NewTarget(p.target, p.dir)
	harness.Must(b, err)
	c, err := target.catalog(b.Context())
	harness.Must(b, err)
	for i := range repositories {
		id := idOf('a')
		id.Repository = fmt.Sprintf("%c%c%c", 'a'+i/676, 'a'+i/26%26, 'a'+i%26) + volume[3:]
		_, err := target.create(b.Context(), place{volume: id.Repository})
		harness.Must(b, err)
		harness.Must(b, c.PutBlob(b.Context(), blob.ID(id.Repository), catalogEntry, blob.PutOptions{}))
		stream := manyFiles(b.Context(), 1, 10, 0)
		request := backup.Request{ID: id, Backup: backup.Backup{ID: id.String(), Created: time.Now()}}
		harness.Must(b, errors.Join(target.Store(b.Context(), request, stream), stream.Close()))
	}
	p.wantListed("list", repositories)
}
