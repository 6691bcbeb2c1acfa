package cutover

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

const (
	// Versions 1 and 2 have the fields of their one member at the top.
	journalVersion = 3
	// The journal is in a Secret of this type.
	secretType = "csi.hawser.io/move"
	journalKey = "journal.json"
	// KeyFile is the Secret's other key, with which the pods that copy know each other.
	KeyFile = "key.pem"
)

// Kind says what a cutover is for.
type Kind string

// The kinds of cutover.
const (
	Move    Kind = "move"
	Drain   Kind = "drain"
	Restore Kind = "restore"
	Recover Kind = "recovery"
	Promote Kind = "promotion"
)

var kinds = []Kind{Move, Drain, Restore, Recover, Promote}

// journal is what a cutover has decided.
type journal struct {
	Version   int    `json:"version"`
	ID        string `json:"id"`
	Kind      Kind   `json:"kind"`
	Namespace string `json:"namespace"`
	// Node is the node that is being drained or recovered.
	Node string `json:"node,omitempty"`
	// Asked is the caller's own.
	Asked   json.RawMessage `json:"asked,omitempty"`
	Members []*Member       `json:"members"`
	// ShortDrafts is set in a move that began with version 1, which shortened the name of every draft.
	ShortDrafts bool `json:"shortDrafts,omitempty"`
	// AnyOwner lets the new volumes choose the owner of every file.
	AnyOwner bool `json:"anyOwner,omitempty"`

	// Undoing is set while the claims get their old volumes back. That must end before anything else is done.
	Undoing bool `json:"undoing,omitempty"`
	// Copied is set once every new volume is whole. Only then is any claim let go.
	Copied bool `json:"copied"`
	// Swapping is saved before the first new volume is reserved. Of a run and an abort at once, only one can save.
	Swapping bool `json:"swapping,omitempty"`
}

// Member is one claim of a unit.
type Member struct {
	// State has the claim that is bound to From. Release 0.2.0 never set Fenced, so its final passes are made again.
	rebind.State
	From End `json:"from"`
	To   End `json:"to"`
	// Source, Empty and Late are as in Target. Back means that To is a volume that an earlier cutover left.
	Source *corev1.TypedLocalObjectReference `json:"source,omitempty"`
	Empty  bool                              `json:"empty,omitempty"`
	Late   bool                              `json:"late,omitempty"`
	Back   bool                              `json:"back,omitempty"`
	// SourceNode is as in Target.
	SourceNode string `json:"sourceNode,omitempty"`
	// Resize means that the claim is to ask for the size of To.
	Resize bool `json:"resize,omitempty"`
	// Like has the placement and claims of a pod that used the claim, so that the new volume is where it can go.
	Like corev1.PodSpec `json:"like"`
	// DraftNode is where the provisioner is to make the volume, without waiting for the scheduler.
	DraftNode string `json:"draftNode,omitempty"`
	// Warm is set after the Copier's first pass, and Bytes is what that pass measured.
	Warm  bool  `json:"warm"`
	Bytes int64 `json:"bytes"`
}

// End is the old volume or the new one.
type End struct {
	// Volume is empty until a new volume has been made.
	Volume string            `json:"volume"`
	Class  string            `json:"class"`
	Size   resource.Quantity `json:"size"`
	// Attributes is the volume's VolumeAttributesClass.
	Attributes *string `json:"attributes,omitempty"`
	// Node, if set, is where the pod at this end must run.
	Node string `json:"node"`
}

// Name returns the name of the member's claim.
func (m *Member) Name() string { return m.Saved.Name }

// ObjectName names a pod that serves the member.
func (m *Member) ObjectName(part string) string { return nameFor(m.Name(), part) }

// IsRaw reports whether the claim is of a block device.
func (m *Member) IsRaw() bool {
	return m.Saved.Spec.VolumeMode != nil && *m.Saved.Spec.VolumeMode == corev1.PersistentVolumeBlock
}

// ReadableInUse reports whether a second pod may have the claim.
func (m *Member) ReadableInUse() bool {
	return !slices.Contains(m.Saved.Spec.AccessModes, corev1.ReadWriteOncePod)
}

func (m *Member) isCopy() bool { return m.Source == nil && !m.Empty && !m.Late && !m.Back }

func nameFor(claim, part string) string {
	return strings.TrimSuffix(mover.ShortName(claim)+"-move-"+part, "-")
}

// SecretName names the journal's Secret.
func (u *Unit) SecretName() string {
	switch first := u.Members[0].Name(); {
	case u.secret != nil:
		return u.secret.Name
	case u.Home != "":
		return fmt.Sprintf("move-%.16x", sha256.Sum256([]byte(u.Namespace+"/"+first)))
	case len(u.Members) > 1:
		return nameFor(first, "all")
	default:
		return nameFor(first, "")
	}
}

// DraftName names the claim through which a member's new volume is made and filled.
func (u *Unit) DraftName(m *Member) string {
	if u.ShortDrafts {
		return m.ObjectName(u.ID)
	}
	return mover.DraftName(m.Name(), u.ID)
}

// Metadata is that of an object of the cutover.
func (u *Unit) Metadata(name string) metav1.ObjectMeta {
	labels := map[string]string{wellknown.NameLabel: mover.Name}
	return metav1.ObjectMeta{Namespace: u.Namespace, Name: name, Labels: labels}
}

func (e *Engine) secrets(namespace string) coreclient.SecretInterface {
	return e.API.CoreV1().Secrets(cmp.Or(e.Home, namespace))
}

// decode reads a journal of any version.
func (e *Engine) decode(secret *corev1.Secret) (*Unit, error) {
	u, text := e.newUnit(journal{}), secret.Data[journalKey]
	if err := statefile.Decode(text, journalVersion, &u.journal); err != nil {
		return nil, err
	}
	if u.Version < journalVersion {
		var old struct {
			Member
			Asked struct{ BackTo, Size string }
		}
		if err := json.Unmarshal(text, &old); err != nil {
			return nil, err
		}
		old.Back, old.Resize = old.Asked.BackTo != "", old.Asked.Size != ""
		u.Members, u.Kind, u.Namespace = []*Member{&old.Member}, Move, secret.Namespace
		u.Version, u.ShortDrafts = journalVersion, u.Version == 1
	}
	nameless := func(m *Member) bool { return m == nil || m.Saved == nil }
	if secret.Type != secretType || len(u.Members) == 0 || slices.ContainsFunc(u.Members, nameless) ||
		e.Home == "" && u.Namespace != secret.Namespace {
		return nil, errMalformed
	}
	u.secret = secret
	return u, nil
}

// journals returns those that can be read, and have not been checked yet.
func (e *Engine) journals(ctx context.Context, namespace string) (units []*Unit, _ error) {
	secrets, err := kube.List[corev1.Secret](ctx, e.secrets(namespace),
		metav1.ListOptions{FieldSelector: "type=" + secretType})
	for i := range secrets {
		if u, err := e.decode(&secrets[i]); err == nil && (namespace == "" || u.Namespace == namespace) {
			units = append(units, u)
		}
	}
	return units, err
}

// Underway returns the units of a namespace, or of all, that have begun. It leaves out a journal that is not valid,
// so that one tenant cannot stop a command that serves others.
func (e *Engine) Underway(ctx context.Context, namespace string) (valid []*Unit, _ error) {
	units, err := e.journals(ctx, namespace)
	for _, u := range units {
		if err := u.check(ctx); err == nil {
			valid = append(valid, u)
		} else if !isForged(err) {
			return nil, err
		}
	}
	return valid, err
}

func (u *Unit) hasAny(claims []string) bool {
	return slices.ContainsFunc(u.Members, func(m *Member) bool { return slices.Contains(claims, m.Name()) })
}

// Find returns the unit under way that has any of these claims, or nil.
func (e *Engine) Find(ctx context.Context, namespace string, claims ...string) (*Unit, error) {
	units, err := e.journals(ctx, namespace)
	i := slices.IndexFunc(units, func(u *Unit) bool { return u.hasAny(claims) })
	if i < 0 {
		return nil, err
	}
	if err := units[i].check(ctx); isForged(err) {
		return nil, fmt.Errorf("the journal in the Secret %s cannot be followed, and may be forged: %w; "+
			"find out who wrote that Secret, and delete it", units[i].secret.Name, err)
	} else if err != nil {
		return nil, err
	}
	return units[i], nil
}

// checkNameIsFree refuses a new unit whose journal could not be saved.
func (u *Unit) checkNameIsFree(ctx context.Context) error {
	secret, err := kube.Find(ctx, u.secrets(u.Namespace), u.SecretName())
	if secret == nil {
		return err
	} else if _, err := u.decode(secret); err != nil {
		return fmt.Errorf("the Secret %s is in the way, and is not a journal that this release can read: %w",
			secret.Name, err)
	}
	return fmt.Errorf("the Secret %s is in the way, and is the journal of other claims", secret.Name)
}

var (
	idPattern    = regexp.MustCompile(`^[a-z2-7]{6}$`)
	errMalformed = errors.New("no command could have written it")
)

func isForged(err error) bool {
	return errors.Is(err, rebind.ErrForeign) || errors.Is(err, errMalformed)
}

func newJournal(kind Kind, namespace string) journal {
	return journal{Version: journalVersion, ID: strings.ToLower(rand.Text()[:6]), Kind: kind, Namespace: namespace}
}

func isName(name string) bool { return len(validation.IsDNS1123Subdomain(name)) == 0 }

// check validates the journal, since a tenant can write it and an administrator runs the command.
func (u *Unit) check(ctx context.Context) error {
	distinct := slices.Compact(slices.Sorted(slices.Values(u.Claims())))
	if !idPattern.MatchString(u.ID) || !slices.Contains(kinds, u.Kind) || len(distinct) != len(u.Members) {
		return errMalformed
	}
	return Each(ctx, u.Members, func(ctx context.Context, m *Member) error {
		names := []string{u.Node, m.From.Class, m.From.Node, m.To.Volume, m.To.Class, m.To.Node, m.DraftNode}
		if !isName(m.Name()) || !isName(m.From.Volume) || m.Saved.Spec.VolumeName != m.From.Volume ||
			slices.ContainsFunc(names, func(name string) bool { return name != "" && !isName(name) }) {
			return errMalformed
		}
		for _, name := range []string{m.From.Volume, m.To.Volume} {
			if name == "" {
				continue
			}
			pv, err := kube.Find(ctx, u.API.Volumes(), name)
			if pv != nil {
				err = u.Binding(m).CheckOwns(ctx, pv)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// Begin saves the journal of a planned unit. Run does so too.
func (u *Unit) Begin(ctx context.Context) error {
	if u.secret != nil {
		return u.Save(ctx)
	}
	forget := func(ctx context.Context, m *Member) error { // what an earlier cutover noted may be out of date
		return u.Binding(m).EditVolume(ctx, m.From.Volume, func(pv *corev1.PersistentVolume) {
			rebind.MoveNote.Remove(pv)
			delete(pv.Annotations, markKey)
		})
	}
	if err := steps(ctx, u.CheckAlone, u.forAll(forget), u.Save); err != nil {
		return err
	}
	// Two units that share a claim may have journals of different names, so both could have been saved.
	if err := u.CheckAlone(ctx); err != nil {
		return errors.Join(err, u.deleteJournal(ctx))
	}
	return nil
}

// CheckAlone refuses a planned unit if another has any of its claims, or has swapped their volumes since the plan.
func (u *Unit) CheckAlone(ctx context.Context) error {
	unchanged := func(ctx context.Context, m *Member) error {
		claim, err := kube.Find(ctx, u.claims(), m.Name())
		if err == nil && !m.IsSaved(claim) {
			return fmt.Errorf("the claim %s has been deleted or made again since the plan", m.Name())
		}
		return err
	}
	return steps(ctx, u.checkJournals, u.hook(u.Alone), u.forAll(unchanged))
}

func (u *Unit) checkJournals(ctx context.Context) error {
	units, err := u.journals(ctx, u.Namespace)
	if slices.ContainsFunc(units, func(other *Unit) bool { return other.ID != u.ID && other.hasAny(u.Claims()) }) {
		return errOvertaken
	}
	return err
}

// Save stores the journal. It fails if another run has saved since this one last did.
func (u *Unit) Save(ctx context.Context) error {
	text, err := json.Marshal(u.journal)
	if err != nil || u.secret != nil && bytes.Equal(text, u.secret.Data[journalKey]) {
		return err
	}
	secret := u.secret.DeepCopy()
	if secret == nil {
		secret = &corev1.Secret{ObjectMeta: u.Metadata(u.SecretName()), Type: secretType}
		secret.Namespace, secret.Data = cmp.Or(u.Home, u.Namespace), map[string][]byte{journalKey: text}
		if secret.Data[KeyFile], err = mover.NewKey(); err == nil {
			secret, err = u.secrets(u.Namespace).Create(ctx, secret, metav1.CreateOptions{})
		}
	} else {
		secret.Data[journalKey] = text
		secret, err = u.secrets(u.Namespace).Update(ctx, secret, metav1.UpdateOptions{})
	}
	if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
		return errOvertaken
	} else if err == nil {
		u.secret = secret
	}
	return err
}

var errOvertaken = errors.New("another run is ahead of this one with these claims; let that run finish")

func (u *Unit) deleteJournal(ctx context.Context) error {
	err := kube.Remove(ctx, u.secrets(u.Namespace), metav1.ObjectMeta{Name: u.secret.Name, UID: u.secret.UID})
	if err == nil {
		u.secret = nil
	}
	return err
}
