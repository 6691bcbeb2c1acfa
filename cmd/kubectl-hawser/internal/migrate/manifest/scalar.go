package manifest

import (
	"cmp"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// enums are the values that the API server takes, for each type that has a fixed set.
var enums = map[reflect.Type][]string{
	reflect.TypeFor[corev1.PersistentVolumeReclaimPolicy](): {"Retain", "Delete", "Recycle"},
	reflect.TypeFor[corev1.PersistentVolumeMode]():          {"Filesystem", "Block"},
	reflect.TypeFor[storagev1.VolumeBindingMode]():          {"Immediate", "WaitForFirstConsumer"},
	reflect.TypeFor[corev1.NodeSelectorOperator]():          {"In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"},
	reflect.TypeFor[corev1.PersistentVolumeAccessMode](): {
		"ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod",
	},
}

// shortModes are the access modes as kubectl's tables show them.
var shortModes = map[string]string{
	"rwo": "ReadWriteOnce", "rox": "ReadOnlyMany", "rwx": "ReadWriteMany", "rwop": "ReadWriteOncePod",
}

// quantity leaves out the numbers that Kubernetes' parser would spend minutes on.
var quantity = regexp.MustCompile(`^[+-]?[0-9.]{1,32}([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$`)

// scalar makes a value what the API wants in its place. So `repl: 3` and `image: 0123` are the text
// that was typed, `readOnly: yes` and `lun: "1"` are a truth value and a number, and DELETE is Delete.
func scalar(node *yaml.Node, t reflect.Type) (any, error) {
	text := strings.TrimSpace(node.Value)
	word := strings.ToLower(text)
	switch accepted, kind := enums[t], t.Kind(); {
	case accepted != nil && word == "" && t != reflect.TypeFor[corev1.PersistentVolumeAccessMode]():
		return nil, nil
	case accepted != nil:
		meant := func(name string) bool { return strings.EqualFold(name, cmp.Or(shortModes[word], word)) }
		if i := slices.IndexFunc(accepted, meant); i >= 0 {
			return accepted[i], nil
		}
		return nil, fmt.Errorf("%.64q on line %d is not one of %s", text, node.Line, strings.Join(accepted, ", "))
	case t == reflect.TypeFor[resource.Quantity]():
		if !quantity.MatchString(text) {
			return nil, fmt.Errorf("%.64q on line %d is not a size as Kubernetes writes them, such as 10Gi", text,
				node.Line)
		}
		return text, nil
	case kind == reflect.String:
		return node.Value, nil
	case kind == reflect.Bool && slices.Contains([]string{"true", "yes", "on", "y"}, word):
		return true, nil
	case kind == reflect.Bool && slices.Contains([]string{"false", "no", "off", "n"}, word):
		return false, nil
	case kind == reflect.Bool:
		return nil, fmt.Errorf("line %d has no truth value; write true or false", node.Line)
	case (kind == reflect.Int32 || kind == reflect.Int64) && node.ShortTag() == "!!str":
		n, err := strconv.Atoi(word)
		if err != nil {
			return nil, fmt.Errorf("line %d needs a whole number", node.Line)
		}
		return n, nil
	}
	var value any
	err := node.Decode(&value)
	return value, err
}
