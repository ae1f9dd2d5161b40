package runconfig

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"kermo.dev/kubelet/internal/downward"
)

// environment resolves a container's variables. Later sources win: Services, envFrom, then env.
func (b *Builder) environment(ctx context.Context, pod *corev1.Pod, c *corev1.Container) (map[string]string, error) {
	services, err := b.Objects.Services(ctx, pod)
	if err != nil {
		return nil, err
	}
	env := map[string]string{}
	for _, service := range services {
		addService(env, service)
	}
	sources := envSources{b: b, pod: pod, read: map[string]map[string]string{}}
	for _, from := range c.EnvFrom {
		var data map[string]string
		switch {
		case from.ConfigMapRef != nil:
			data, err = sources.data(ctx, "ConfigMap", from.ConfigMapRef.Name, from.ConfigMapRef.Optional)
		case from.SecretRef != nil:
			data, err = sources.data(ctx, "Secret", from.SecretRef.Name, from.SecretRef.Optional)
		}
		if err != nil {
			return nil, fmt.Errorf("envFrom: %w", err)
		}
		for key, value := range data {
			env[from.Prefix+key] = value
		}
	}
	size := 0
	for _, v := range c.Env {
		value, found := expand(v.Value, env), true
		switch from := v.ValueFrom; {
		case from == nil:
		case from.FieldRef != nil:
			value, err = downward.Field(pod, from.FieldRef.FieldPath)
		case from.ResourceFieldRef != nil:
			value, err = downward.Resource(pod, c.Name, from.ResourceFieldRef, b.Allocatable)
		case from.ConfigMapKeyRef != nil:
			value, found, err = sources.key(ctx, "ConfigMap", from.ConfigMapKeyRef.Name, from.ConfigMapKeyRef.Key, from.ConfigMapKeyRef.Optional)
		case from.SecretKeyRef != nil:
			value, found, err = sources.key(ctx, "Secret", from.SecretKeyRef.Name, from.SecretKeyRef.Key, from.SecretKeyRef.Optional)
		}
		if err != nil {
			return nil, fmt.Errorf("variable %s: %w", v.Name, err)
		}
		if size += len(value); size > maxExec {
			return nil, fmt.Errorf("variable %s: %w", v.Name, ErrTooLarge)
		}
		if found {
			env[v.Name] = value
		}
	}
	return env, nil
}

// envSources reads each object once, so that a container's variables agree with each other.
type envSources struct {
	b    *Builder
	pod  *corev1.Pod
	read map[string]map[string]string
}

func (s envSources) data(ctx context.Context, kind, name string, optional *bool) (map[string]string, error) {
	if data, done := s.read[kind+name]; done {
		return data, nil
	}
	data := map[string]string{}
	var err error
	if kind == "Secret" {
		var secret corev1.Secret
		secret, err = s.b.Objects.Secret(ctx, s.pod, s.pod.Namespace, name, false)
		for key, value := range secret.Data {
			data[key] = string(value)
		}
	} else {
		var configMap corev1.ConfigMap
		configMap, err = s.b.Objects.ConfigMap(ctx, s.pod, name, false)
		data = configMap.Data
	}
	if err == nil {
		s.read[kind+name] = data
	} else if apierrors.IsNotFound(err) && ptr.Deref(optional, false) {
		return nil, nil
	}
	return data, err
}

func (s envSources) key(ctx context.Context, kind, name, key string, optional *bool) (value string, found bool, err error) {
	data, err := s.data(ctx, kind, name, optional)
	if value, found = data[key]; err == nil && !found && !ptr.Deref(optional, false) {
		err = fmt.Errorf("%s %s has no key %q", kind, name, key)
	}
	return value, found, err
}

// addService adds a Service's variables, those in the style of Docker's links among them.
func addService(env map[string]string, s *corev1.Service) {
	shout := func(name string) string { return strings.ToUpper(strings.ReplaceAll(name, "-", "_")) }
	prefix, ip := shout(s.Name), s.Spec.ClusterIP
	env[prefix+"_SERVICE_HOST"] = ip
	for i, p := range s.Spec.Ports {
		port, protocol := strconv.Itoa(int(p.Port)), strings.ToLower(string(p.Protocol))
		url := protocol + "://" + net.JoinHostPort(ip, port)
		if i == 0 {
			env[prefix+"_SERVICE_PORT"], env[prefix+"_PORT"] = port, url
		}
		if p.Name != "" {
			env[prefix+"_SERVICE_PORT_"+shout(p.Name)] = port
		}
		link := prefix + "_PORT_" + port + "_" + string(p.Protocol)
		env[link], env[link+"_PROTO"], env[link+"_PORT"], env[link+"_ADDR"] = url, protocol, port, ip
	}
}

// maxExec is the most that the kernel takes of arguments and environment. References can double a text
// again and again, so expansion stops just past it: what is cut off could never have been run.
const maxExec = 6 << 20

// ErrTooLarge stands for the refusal that the runtime would give, had the environment been expanded in full.
var ErrTooLarge = fmt.Errorf("the environment is over %d MiB, the most that Linux gives a program", maxExec>>20)

// expand replaces $(NAME) where NAME is set, and $$ by $. All else stays as written.
func expand(text string, env map[string]string) string {
	var out strings.Builder
	for out.Len() <= maxExec {
		before, rest, found := strings.Cut(text, "$")
		out.WriteString(before)
		if !found {
			return out.String()
		}
		if end := strings.IndexByte(rest, ')'); strings.HasPrefix(rest, "(") && end > 0 {
			value, set := env[rest[1:end]]
			if !set {
				value = "$" + rest[:end+1]
			}
			out.WriteString(value)
			text = rest[end+1:]
			continue
		}
		out.WriteByte('$')
		text = strings.TrimPrefix(rest, "$")
	}
	return out.String()
}

// ExpandCommand expands a probe's command with the container's literal variables, which are all
// that the API lets a probe see.
func ExpandCommand(command []string, c *corev1.Container) []string {
	env := map[string]string{}
	for _, v := range c.Env {
		env[v.Name] = v.Value
	}
	return expandAll(command, env)
}

func expandAll(texts []string, env map[string]string) []string {
	var out []string
	size := 0
	for _, text := range texts {
		out = append(out, expand(text, env))
		if size += len(out[len(out)-1]); size > maxExec {
			break
		}
	}
	return out
}
