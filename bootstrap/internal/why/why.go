package why

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// An Answer is what `-o json` prints. Fields may be added to it, but not changed.
type Answer struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
	State     string `json:"state"`
	// Causes is empty if nothing is wrong.
	Causes []Cause  `json:"causes"`
	Notes  []string `json:"notes,omitempty"`
}

// A Cause is the end of one trail.
type Cause struct {
	// Reason is a fixed word for programs, such as ImagePull.
	Reason  string `json:"reason"`
	Summary string `json:"summary"`
	// Trail leads from the object that was asked about to the one where the cause lies.
	Trail    []string `json:"trail,omitempty"`
	Evidence []string `json:"evidence,omitempty"`
	Next     string   `json:"next"`
	// Others counts further objects that have the same cause.
	Others int `json:"others,omitempty"`
	// Passing is set for what needs only time.
	Passing bool `json:"passing,omitempty"`
}

// cause returns one cause, as a list. Empty pieces of evidence are left out.
func cause(reason, summary, next string, evidence ...string) []Cause {
	return []Cause{{Reason: reason, Summary: summary, Next: next, Evidence: slices.DeleteFunc(evidence, func(e string) bool { return e == "" })}}
}

func passing(reason, summary string, evidence ...string) []Cause {
	causes := cause(reason, summary, "Wait, and ask again.", evidence...)
	causes[0].Passing = true
	return causes
}

// via puts a step at the head of each cause's trail.
func via(step string, causes []Cause) []Cause {
	for i := range causes {
		causes[i].Trail = append([]string{step}, causes[i].Trail...)
	}
	return causes
}

// Merge folds causes that say the same into the first of them, and puts those that pass last.
func Merge(causes []Cause) []Cause {
	var lasting, brief []Cause
	for _, c := range causes {
		list := &lasting
		if c.Passing {
			list = &brief
		}
		if i := slices.IndexFunc(*list, func(o Cause) bool { return o.Reason == c.Reason && o.Summary == c.Summary }); i >= 0 {
			(*list)[i].Others += 1 + c.Others
		} else {
			*list = append(*list, c)
		}
	}
	return append(lasting, brief...)
}

// A Kind is a kind of object that can be asked about.
type Kind struct {
	Name       string
	Resource   string
	Namespaced bool
	aliases    []string
	explain    func(s *Snapshot, namespace, name string) (state string, causes []Cause, found bool)
}

func explainer[T interface {
	comparable
	metav1.Object
}](list func(*Snapshot) List[T], explain func(*Snapshot, T) (string, []Cause)) func(*Snapshot, string, string) (string, []Cause, bool) {
	return func(s *Snapshot, namespace, name string) (string, []Cause, bool) {
		var absent T
		o := list(s).Get(namespace, name)
		if o == absent {
			return "", nil, false
		}
		state, causes := explain(s, o)
		return state, causes, true
	}
}

// A Target is the object that is asked about.
type Target struct {
	Kind            Kind
	Namespace, Name string
}

// ParseTarget reads KIND/NAME, with the kind spelled in any way that kubectl takes.
func ParseTarget(text, namespace string) (Target, error) {
	word, name, _ := strings.Cut(text, "/")
	word, _, _ = strings.Cut(strings.ToLower(word), ".")
	var known []string
	for _, kind := range kinds {
		known = append(known, strings.ToLower(kind.Name))
		if name == "" || strings.Contains(name, "/") || word != kind.Resource && word != strings.ToLower(kind.Name) && !slices.Contains(kind.aliases, word) {
			continue
		}
		if !kind.Namespaced {
			namespace = ""
		}
		return Target{kind, namespace, name}, nil
	}
	return Target{}, fmt.Errorf("%q is not of the form KIND/NAME, where KIND is one of %s", text, strings.Join(known, ", "))
}

// Explain answers for one object. It fails if the snapshot lacks it.
func Explain(s *Snapshot, t Target) (Answer, error) {
	state, causes, found := t.Kind.explain(s, t.Namespace, t.Name)
	if err := s.Unread[t.Kind.Resource]; !found && err != nil {
		return Answer{}, err
	} else if !found && t.Kind.Namespaced {
		return Answer{}, fmt.Errorf("%w in namespace %s", apierrors.NewNotFound(schema.GroupResource{Resource: t.Kind.Resource}, t.Name), t.Namespace)
	} else if !found {
		return Answer{}, apierrors.NewNotFound(schema.GroupResource{Resource: t.Kind.Resource}, t.Name)
	}
	a := Answer{Kind: t.Kind.Name, Namespace: t.Namespace, Name: t.Name, State: state, Causes: append([]Cause{}, Merge(causes)...)}
	if len(s.Unread) > 0 {
		a.Notes = append(a.Notes, "these could not be listed, so a cause among them would be missed: "+strings.Join(slices.Sorted(maps.Keys(s.Unread)), ", "))
	}
	return a, nil
}

// kubectl words a command about an object's namespace.
func kubectl(o metav1.Object, format string, args ...any) string {
	if o.GetNamespace() != "" {
		format = "-n " + o.GetNamespace() + " " + format
	}
	return "`kubectl " + fmt.Sprintf(format, args...) + "`"
}

// Some lists the first few names.
func Some(names []string) string {
	const shown = 4
	if len(names) <= shown {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
}

// idle explains that a daemon does no work, if its lease shows so.
func (s *Snapshot) idle(daemon string) []Cause {
	if _, problem := s.Leader(daemon); problem != "" {
		return cause("NoLeader", "no "+daemon+" is at work", "Run `kermoadm doctor`, and start "+daemon+" on a control-plane node.", problem)
	}
	return nil
}
