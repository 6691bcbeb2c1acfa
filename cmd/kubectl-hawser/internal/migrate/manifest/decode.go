package manifest

import (
	"cmp"
	"encoding/json"
	"errors"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kjson "sigs.k8s.io/json"
)

const (
	nullTag   = "!!null"
	stringTag = "!!str"
	mergeTag  = "!!merge"
)

// decode fills an API object from node, and returns the paths of the fields that it has no place for.
func decode(node *yaml.Node, object any) (unknown []string, err error) {
	retype(node, reflect.TypeOf(object))
	var fields any
	if err := node.Decode(&fields); err != nil {
		return nil, err
	}
	text, err := json.Marshal(fields)
	if err != nil {
		return nil, err
	}
	mistakes, err := kjson.UnmarshalStrict(text, object, kjson.DisallowUnknownFields)
	for _, mistake := range mistakes {
		var field kjson.FieldError
		if errors.As(mistake, &field) && !obsolete(field.FieldPath()) {
			unknown = append(unknown, field.FieldPath())
		}
	}
	return unknown, err
}

// obsolete reports whether old API servers may have written this field, which says nothing of the storage.
func obsolete(path string) bool {
	return strings.HasPrefix(path, "status.") || slices.Contains([]string{"metadata.clusterName", "metadata.initializers"}, path)
}

// retype makes each scalar what the API wants in its place. So `repl: 3` and `image: 0123` are the text
// that was typed, and `readOnly: yes` and `lun: "1"` are a truth value and a number.
func retype(node *yaml.Node, t reflect.Type) {
	node = cmp.Or(node.Alias, node)
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	switch {
	case t == reflect.TypeFor[metav1.Time](): // no conversion needs one, so its format does not matter
		*node = yaml.Node{Kind: yaml.ScalarNode, Tag: nullTag}
	case node.Kind == yaml.ScalarNode && node.Tag != nullTag:
		retypeScalar(node, t.Kind())
	case node.Kind == yaml.SequenceNode && t.Kind() == reflect.Slice:
		for _, item := range node.Content {
			retype(item, t.Elem())
		}
	case node.Kind == yaml.MappingNode:
		for pair := range slices.Chunk(node.Content, 2) {
			key, value := pair[0], pair[1]
			if key.Tag == mergeTag {
				retype(value, t)
				continue
			}
			key.Tag = stringTag
			if member := memberType(t, key.Value); member != nil {
				retype(value, member)
			}
		}
	}
}

func retypeScalar(node *yaml.Node, kind reflect.Kind) {
	switch word := strings.ToLower(strings.TrimSpace(node.Value)); {
	case kind == reflect.String:
		node.Tag = stringTag
	case kind == reflect.Bool && slices.Contains([]string{"true", "yes", "on", "y"}, word):
		node.Tag, node.Value = "!!bool", "true"
	case kind == reflect.Bool && slices.Contains([]string{"false", "no", "off", "n"}, word):
		node.Tag, node.Value = "!!bool", "false"
	case kind == reflect.Int32 && node.Tag == stringTag:
		if n, err := strconv.Atoi(word); err == nil {
			node.Tag, node.Value = "!!int", strconv.Itoa(n)
		}
	}
}

// memberType returns the type that a map or struct has under a JSON key, or nil.
func memberType(t reflect.Type, key string) reflect.Type {
	if t.Kind() == reflect.Map {
		return t.Elem()
	}
	if t.Kind() != reflect.Struct {
		return nil
	}
	for field := range t.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if name == key {
			return field.Type
		}
		if name == "" && field.Anonymous {
			if member := memberType(field.Type, key); member != nil {
				return member
			}
		}
	}
	return nil
}
