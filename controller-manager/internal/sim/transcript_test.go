package sim

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"kermo.dev/controller-manager/internal/api"
	"kermo.dev/controller-manager/internal/cache"
	"kermo.dev/controller-manager/internal/controllers"
)

var update = flag.Bool("update", false, "rewrite the transcripts with what the controllers do now")

// A transcript is comments, commands, and after each command the writes and Events that it led to, indented:
//
//	run NAMES [with NAMES]       start afresh with these controllers; the writes of those after "with" are not shown
//	apply KIND NAME,... YAML     create objects, or merge into them (see expand for the shorthands)
//	delete KIND NAME [POLICY]    delete an object
//	wait DURATION                let time pass
//	kubelet on|off               whether pods are scheduled, started and stopped (see runPod)
//	lag KIND|none                keep one cache from hearing of changes
//	next FATE...                 the fates of the next creates and patches: done, forbidden, dropped, unanswered or fatal
//	dead GROUP|none              have an API group stop answering
//	answer PATH YAML             what a metrics API says
//	restart [DURATION]           restart the controller-manager, after it was down for a time
type transcript struct {
	*world
	out     strings.Builder
	shown   []string
	kubelet bool
	lagging string
	fates   []fate
	said    map[string]bool
	began   time.Time
}

func TestTranscripts(t *testing.T) {
	covered := map[string]bool{}
	for _, file := range get(filepath.Glob("testdata/*.txt")) {
		want := string(get(os.ReadFile(file)))
		for line := range strings.Lines(want) {
			if words := strings.Fields(line); len(words) > 1 && words[0] == "run" {
				for _, name := range strings.Split(words[1], ",") {
					covered[name] = true
				}
			}
		}
		t.Run(strings.TrimSuffix(filepath.Base(file), ".txt"), func(t *testing.T) {
			var s transcript
			defer func() {
				if t.Failed() && *update {
					t.Logf("%.4000s", &s.out)
				}
			}()
			for line := range strings.Lines(want) {
				if !strings.HasPrefix(line, "    ") {
					s.out.WriteString(line)
					s.do(t, strings.Fields(line))
				}
			}
			if *update {
				must(os.WriteFile(file, []byte(s.out.String()), 0o644))
			} else if diff := cmp.Diff(want, s.out.String()); diff != "" {
				t.Errorf("-want +got:\n%s", diff)
			}
		})
	}
	for _, entry := range controllers.All {
		if !covered[entry.Name] {
			t.Errorf("the %s controller has no transcript", entry.Name)
		}
	}
}

func (s *transcript) do(t *testing.T, words []string) {
	if len(words) == 0 || words[0] == "#" {
		return
	}
	s.said = map[string]bool{}
	if s.world != nil {
		s.began = s.now
	}
	switch words[0] {
	case "run":
		s.shown, s.kubelet, s.lagging, s.fates = strings.Split(words[1], ","), false, "", nil
		s.world = newWorld(t, slices.DeleteFunc(strings.Split(strings.Join(words[1:], ","), ","), func(w string) bool { return w == "with" })...)
		s.fateOf, s.onWrite, s.onEvent = s.nextFate, s.showWrite, s.showEvent
	case "apply":
		for name := range strings.SplitSeq(words[2], ",") {
			s.apply(words[1], name, strings.Join(words[3:], " "))
		}
	case "delete":
		policy := metav1.DeletionPropagation(strings.Join(words[3:], ""))
		get(s.write(api.Write{Verb: api.Delete, Ref: refTo(words[1], words[2]), Options: metav1.DeleteOptions{PropagationPolicy: &policy}}))
	case "wait":
		s.pass(get(time.ParseDuration(words[1])), s.rest)
	case "kubelet":
		s.kubelet = words[1] == "on"
	case "lag":
		s.lagging = words[1]
	case "next":
		s.fates = nil
		for _, word := range words[1:] {
			s.fates = append(s.fates, fate(slices.Index([]string{"done", "forbidden", "dropped", "unanswered", "fatal"}, word)))
		}
	case "dead":
		s.dead = words[1]
		s.discover()
	case "answer":
		s.answers[words[1]] = string(get(yaml.YAMLToJSON([]byte(s.expand(strings.Join(words[2:], " "))))))
	case "restart":
		if len(words) > 1 {
			s.now = s.now.Add(get(time.ParseDuration(words[1])))
		}
		s.restart()
	default:
		t.Fatalf("unknown command %q", words[0])
	}
	s.rest()
}

func (s *transcript) rest() {
	s.settle(func() bool {
		return s.kubelet && slices.ContainsFunc(all[*corev1.Pod](s.server), func(pod *corev1.Pod) bool { return s.runPod(pod, "n1") })
	}, func(store *cache.Store) bool { return store.Resource.Kind == s.lagging })
}

func (s *transcript) nextFate(w api.Write) (next fate) {
	if len(s.fates) > 0 && (w.Verb == api.Create || w.Verb == api.Patch) {
		next, s.fates = s.fates[0], s.fates[1:]
	}
	return next
}

func (s *transcript) show(controller, line string) {
	if slices.Contains(s.shown, controller) {
		if s.now.After(s.began) && !s.began.IsZero() {
			line = fmt.Sprintf("+%s %s", s.now.Sub(s.began), line)
		}
		fmt.Fprintf(&s.out, "    %s\n", strings.TrimSpace(line))
	}
}

// showEvent shows an Event once for each command, as the recorder would merge its repeats.
func (s *transcript) showEvent(controller string, about corev1.ObjectReference, kind, reason, message string) {
	line := fmt.Sprintf("%s %s on %s: %s", kind, reason, about.Name, message)
	if repeatsWrite := strings.HasPrefix(reason, "Successful") || reason == "ScalingReplicaSet"; !s.said[line] && !repeatsWrite {
		s.said[line] = true
		s.show(controller, line)
	}
}

func (s *transcript) showWrite(controller string, w api.Write, before, after api.Object, err error) {
	line := strings.Join(strings.Fields(fmt.Sprintln(strings.ToLower(string(w.Verb)), w.Resource.Kind, w.Name, w.Subresource)), " ")
	switch {
	case err != nil:
		line += " failed"
	case w.Verb == api.Delete:
		if w.Options.GracePeriodSeconds != nil {
			line += " at once"
		} else if policy := w.Options.PropagationPolicy; policy != nil && *policy != metav1.DeletePropagationBackground {
			line += " " + string(*policy)
		}
	default:
		if before == nil {
			before = w.Resource.New()
		}
		var difference any
		must(json.Unmarshal(get(jsonpatch.CreateMergePatch(get(json.Marshal(before)), get(json.Marshal(after)))), &difference))
		line += " " + brief("", difference)
	}
	s.show(controller, line)
}

// noise is left out of transcripts.
var noise = strings.Fields(`uid resourceVersion creationTimestamp generation observedGeneration generateName namespace apiVersion controller
	blockOwnerDeletion lastTransitionTime lastUpdateTime lastProbeTime lastHeartbeatTime timeAdded selector tolerations fullyLabeledReplicas
	app pod-template-hash deployment.kubernetes.io/desired-replicas deployment.kubernetes.io/max-replicas endpointslice.kubernetes.io/managed-by
	statefulset.kubernetes.io/pod-name apps.kubernetes.io/pod-index valueFrom`)

// brief writes JSON tersely: no quotes, no domains in keys, and a condition as Type=Status/Reason.
func brief(key string, value any) string {
	var parts []string
	switch value := value.(type) {
	case map[string]any:
		switch key {
		case "conditions[]":
			return strings.TrimSuffix(fmt.Sprint(value["type"], "=", value["status"], "/", value["reason"]), "/<nil>")
		case "ownerReferences[]", "targetRef", "active[]":
			return fmt.Sprint(value["name"])
		}
		for _, name := range slices.Sorted(maps.Keys(value)) {
			if text := brief(name, value[name]); text != "" && !slices.Contains(noise, name) && (key != "metadata" || name != "name") {
				parts = append(parts, name[strings.LastIndex(name, "/")+1:]+":"+text)
			}
		}
		if len(parts) == 0 || key == "" || len(parts) == 1 && !strings.HasSuffix(key, "[]") {
			return strings.Join(parts, " ")
		}
		return "{" + strings.Join(parts, " ") + "}"
	case []any:
		for _, item := range value {
			parts = append(parts, brief(key+"[]", item))
		}
		return "[" + strings.Join(parts, " ") + "]"
	case nil:
		return "-"
	}
	if text := fmt.Sprint(value); len(text) < 120 {
		return text
	}
	return "..."
}
