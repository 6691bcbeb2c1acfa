//go:build cluster && long

package cluster

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
)

// offsite gives the path of a file that outlives the first cluster.
func offsite(name string) string {
	return filepath.Join(os.Getenv("HAWSER_CLUSTER_DIR"), "offsite", name)
}

// The server that scripts/offsite.sh starts.
const s3Address, s3Key, s3Secret = "10.0.0.254:8333", "access", "secret"

func awaitBucket(t *testing.T) {
	client, err := minio.New(s3Address, &minio.Options{Creds: credentials.NewStaticV4(s3Key, s3Secret, ""), MaxRetries: 1})
	check(t, err)
	eventually(t, func() error {
		_ = client.MakeBucket(t.Context(), "hawser", minio.MakeBucketOptions{}) // the put shows whether it is there
		_, err := client.PutObject(t.Context(), "hawser", "ready", strings.NewReader("yes"), 3, minio.PutObjectOptions{})
		return err
	})
}

// reader follows a page of the docs, in a directory of its own.
type reader struct {
	t         *testing.T
	dir, page string
}

// openPage gives a reader whose directory has the chart and the examples, as a clone does.
func openPage(t *testing.T, page string) reader {
	r := reader{t, t.TempDir(), page}
	deploy, err := filepath.Abs("../../deploy")
	check(t, err)
	check(t, os.Symlink(deploy, filepath.Join(r.dir, "deploy")))
	return r
}

// blocks gives the code of a section.
func (r reader) blocks(heading string) (code []string) {
	r.t.Helper()
	_, section, _ := strings.Cut(readFile(r.t, "../../docs/"+r.page), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	for _, match := range regexp.MustCompile("(?s)```\\w+\n(.*?)```").FindAllStringSubmatch(section, -1) {
		code = append(code, match[1])
	}
	if len(code) == 0 {
		r.t.Fatalf("the docs have no code under %q", heading)
	}
	return code
}

func (r reader) sh(script string) string {
	r.t.Helper()
	cmd := exec.Command("sh", "-ec", strings.ReplaceAll(script, "--timeout=1h", timeoutFlag))
	cmd.Dir = r.dir
	out, err := cmd.CombinedOutput()
	r.t.Logf("%s\n%s", script, out)
	check(r.t, err)
	return string(out)
}

// newReader has a cluster with the chart's defaults, an S3 server, and the files that the docs ask for.
// It gives the commands that turn backups on, and those that make one.
func newReader(t *testing.T) (r reader, turnOn, backUp string) {
	r = openPage(t, "tasks/backup.md")
	t.Cleanup(func() {
		if t.Failed() {
			namespace{t, "shop"}.report()
		}
	})
	check(t, loadPostgres())
	check(t, install())
	awaitBucket(t)
	code := r.blocks("From nothing to a scheduled backup")
	files := map[string]string{
		"values.yaml": "{}", "backups.yaml": strings.Replace(code[0], "https://s3.example", "http://"+s3Address, 1),
		"AWS_ACCESS_KEY_ID": s3Key + "\n", "AWS_SECRET_ACCESS_KEY": s3Secret + "\n", "passphrase": "kept in a safe\n",
	}
	for name, text := range files {
		check(t, os.WriteFile(filepath.Join(r.dir, name), []byte(text), 0o600))
	}
	return r, code[1], r.blocks("Back up now")[0]
}

func TestFirstClusterBacksUpPostgresUnderLoad(t *testing.T) {
	r, turnOn, backUp := newReader(t)
	shop := namespace{t, "shop"}
	kubectl(t, "create", "namespace", shop.name)
	loadDatabase(shop)
	r.sh(turnOn)
	check(t, awaitDriver())
	shop.snapshot("earlier", "data-db-0", "hawser-local-offsite")
	shop.await("volumesnapshot/earlier", ".status.readyToUse", "true")
	awaitCommits(shop, committed(shop))
	history := committed(shop)
	r.sh(backUp)
	if err := install("--set=snapshots.enabled=true"); err == nil || !strings.Contains(err.Error(), "target offsite") {
		t.Fatalf("an upgrade that drops the target gave %v", err)
	}
	awaitCommits(shop, committed(shop))
	check(t, os.WriteFile(offsite("history"), []byte(history), 0o600))
	expectNoDenials(t)
}

func TestSecondClusterRestoresEveryCommittedRow(t *testing.T) {
	history := readFile(t, offsite("history"))
	r, turnOn, _ := newReader(t)
	turnOn, _, _ = strings.Cut(turnOn, "kubectl -n shop label")
	r.sh(turnOn)
	check(t, awaitDriver())
	said := r.sh(r.blocks("When the cluster is lost")[0])
	imported := regexp.MustCompile(`shop +(\S+-import-\w+) +data-db-0 `).FindAllStringSubmatch(said, -1)
	if len(imported) != 1 {
		t.Fatalf("%d backups were imported, want the latest", len(imported))
	}
	shop := namespace{t, "shop"}
	shop.apply("%s", strings.Replace(r.blocks("Restore")[0], "data-db-0-now", imported[0][1], 1))
	expectCommitted(shop, startPostgres(shop, "db"), history)
	t.Logf("all of the history %s is there", history)

	t.Run("a drill leaves the backups alone", func(t *testing.T) {
		drill, shop := newNamespace(t), namespace{t, "shop"}
		before := stored(shop)
		for range 2 {
			for range 2 {
				shop.kubectlHawser("backup", "import", "--for-class=hawser-local", "--to-namespace", drill.name)
			}
			names := strings.Fields(drill.kubectl("get", "volumesnapshots", "--output=name"))
			if len(names) != len(before) || len(names) < 2 {
				t.Fatalf("%v were imported as %v", before, names)
			}
			for _, name := range names {
				drill.await(name, ".status.readyToUse", "true")
			}
			drill.remove("volumesnapshots", "--all")
		}
		shop.remove("volumesnapshots", "--all")
		eventually(t, prints(`^$`, "get", "volumesnapshotcontents", "--selector=csi.hawser.io/imported", "-oname"))
		expect(t, "the backups", strings.Join(stored(shop), " "), strings.Join(before, " "))
	})

	t.Run("mistakes are named", func(t *testing.T) {
		m := newPlugin(t, "backup")
		m.refuses("--for-class", "import", "--for-class=missing")
		m.refuses("no namespace nowhere", "import", "--for-class=hawser-local", "--to-namespace=nowhere")
		m.refuses("no backup matches", "import", "--for-class=hawser-local", "--claim=other")
		m.refuses("there is no backup", "import", "--for-class=hawser-local", "b1:offsite:none")
		m.refuses("backups has offsite", "list", "--target=other")
		m.refuses("is not a backup", "verify", "s1:local:a")
		m.refuses("unknown command", "lst")
	})
	shop.remove("statefulset/db")
	expectNoDenials(t)
}
