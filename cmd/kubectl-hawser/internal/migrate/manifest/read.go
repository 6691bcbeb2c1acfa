package manifest

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
)

// maxSize is the largest input that Read accepts, in bytes.
const maxSize = 32 << 20

// Read adds the objects in YAML or JSON text: single objects, Lists and arrays, in any number of documents.
func (o *Objects) Read(r io.Reader) error {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(r, unicode.BOMOverride(transform.Nop)), maxSize+1))
	if err != nil {
		return err
	}
	if len(text) > maxSize {
		return fmt.Errorf("larger than the limit of %d MiB; split it, or leave out -f to read the cluster", maxSize>>20)
	}
	decoder := yaml.NewDecoder(bytes.NewReader(separateJSON(text)))
	for empty := true; ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF) && empty:
			return errors.New("holds no Kubernetes objects; export some with: kubectl get pv,pvc,storageclass -A -o yaml")
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return fmt.Errorf("not valid YAML or JSON: %w\n(indent with plain spaces, and leave out code fences and other text around the objects)", err)
		}
		root := document.Content[0]
		if root.Tag == nullTag {
			continue
		}
		empty = false
		// Decoding finds repeated keys and runaway aliases, which parsing alone does not.
		if err := root.Decode(new(any)); err != nil {
			return fmt.Errorf("%w\n(a line of --- goes between two objects)", err)
		}
		if err := o.add(root, ""); err != nil {
			return err
		}
	}
}

// separateJSON makes YAML documents of a stream of JSON values, as jq prints them. Other text is returned as it is.
func separateJSON(text []byte) []byte {
	var documents []byte
	for decoder := json.NewDecoder(bytes.NewReader(text)); ; {
		var value json.RawMessage
		if err := decoder.Decode(&value); errors.Is(err, io.EOF) {
			return documents
		} else if err != nil {
			return text
		}
		documents = fmt.Appendf(documents, "--- %s\n", jsonEscape.ReplaceAllFunc(value, unescape))
	}
}

var jsonEscape = regexp.MustCompile(`(?i)\\ud[89ab]..\\u....|\\.`)

// unescape undoes the two JSON escapes that the YAML parser lacks: a slash, and a pair of surrogates.
func unescape(escape []byte) []byte {
	var character string
	if len(escape) == 2 && escape[1] != '/' || json.Unmarshal(fmt.Appendf(nil, `"%s"`, escape), &character) != nil {
		return escape
	}
	return []byte(character)
}

// add takes in one object or list. The API server leaves the kind out of a typed list's items, so it is implied.
func (o *Objects) add(node *yaml.Node, impliedKind string) error {
	node = cmp.Or(node.Alias, node)
	if node.Kind == yaml.SequenceNode {
		for _, item := range node.Content {
			if err := o.add(item, impliedKind); err != nil {
				return err
			}
		}
		return nil
	}
	var header struct {
		Kind  string
		Items yaml.Node
	}
	// The decoder's own error would quote the text, which may be a secret.
	err := node.Decode(&header)
	kind := cmp.Or(strings.TrimSpace(header.Kind), impliedKind)
	if err != nil || kind == "" {
		return fmt.Errorf("line %d: not a Kubernetes object, since it has no kind; export with -o yaml or -o json", node.Line)
	}
	if itemKind, isList := strings.CutSuffix(kind, "List"); isList {
		if header.Items.ShortTag() == nullTag {
			return nil
		}
		return o.add(&header.Items, itemKind)
	}
	if err := o.addObject(node, kind); err != nil {
		return fmt.Errorf("line %d: %s: %w", node.Line, kind, err)
	}
	return nil
}

func (o *Objects) addObject(node *yaml.Node, kind string) error {
	switch kind {
	case "PersistentVolume":
		return appendNamed(&o.Volumes, node)
	case "StorageClass":
		return appendNamed(&o.Classes, node)
	case "PersistentVolumeClaim":
		var claim corev1.PersistentVolumeClaim
		_, err := decode(node, &claim)
		o.Claims = append(o.Claims, claim)
		return err
	case "Pod", "Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController", "Job", "CronJob":
		var w workload
		_, err := decode(node, &w)
		o.Workloads = append(o.Workloads, Workload{kind, cmp.Or(w.Metadata.Namespace, "default"), w.Metadata.Name, w.volumes()})
		return err
	}
	for _, meant := range []string{"PersistentVolume", "StorageClass", "List"} {
		if strings.EqualFold(kind, meant) {
			return fmt.Errorf("spell the kind %q", meant)
		}
	}
	if o.Others == nil {
		o.Others = map[string]int{}
	}
	o.Others[kind]++
	return nil
}

// appendNamed refuses unknown fields, since a misspelt "pool" would quietly become the default one.
func appendNamed[T any, P interface {
	*T
	GetName() string
}](list *[]T, node *yaml.Node) error {
	var object T
	unknown, err := decode(node, &object)
	name := P(&object).GetName()
	switch {
	case err != nil:
		return err
	case len(unknown) > 0:
		return fmt.Errorf("%q has the unknown field %s; check spelling and indentation", name, strings.Join(unknown, ", "))
	case name == "":
		return errors.New("has no metadata.name")
	case len(validation.IsDNS1123Subdomain(name)) > 0:
		return fmt.Errorf("the name %q must be lower-case letters, digits, dashes and dots", name)
	}
	for i := range *list {
		if earlier := P(&(*list)[i]); earlier.GetName() == name {
			if !reflect.DeepEqual(*earlier, object) {
				return fmt.Errorf("%q is given twice, with different contents; keep one", name)
			}
			return nil
		}
	}
	*list = append(*list, object)
	return nil
}

// workload is the shape that pods, their controllers and CronJobs have in common.
type workload struct {
	Metadata struct {
		Namespace string `json:"namespace"`
		Name      string `json:"name"`
	} `json:"metadata"`
	Spec struct {
		Volumes     []corev1.Volume `json:"volumes"`
		Template    *workload       `json:"template"`
		JobTemplate *workload       `json:"jobTemplate"`
	} `json:"spec"`
}

func (w *workload) volumes() []corev1.Volume {
	if inner := cmp.Or(w.Spec.Template, w.Spec.JobTemplate); inner != nil {
		return inner.volumes()
	}
	return w.Spec.Volumes
}
