package authz

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/zap"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/apis/apiserver"
	"k8s.io/apiserver/pkg/apis/apiserver/validation"
	authorizationcel "k8s.io/apiserver/pkg/authorization/cel"

	"kermo.dev/apiserver/internal/reload"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/apiserver/internal/serverconfig"
)

var knownModes = []string{"AlwaysAllow", "AlwaysDeny", "ABAC", "Webhook", "RBAC", "Node"}

// Options are the --authorization-* flags.
type Options struct {
	modes             []string
	configFile        string
	policyFile        string
	webhookKubeconfig string
	webhookVersion    string
	authorizedTTL     time.Duration
	unauthorizedTTL   time.Duration
}

// AddFlags registers the flags.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.StringSliceVar(&o.modes, "authorization-mode", nil, "authorizers to ask, in order, of "+strings.Join(knownModes, ", ")+" (default Node,RBAC)")
	flags.StringVar(&o.configFile, "authorization-config", "", "AuthorizationConfiguration file, in place of the other authorization flags")
	flags.StringVar(&o.policyFile, "authorization-policy-file", "", "policies of the ABAC mode, one JSON object a line")
	flags.StringVar(&o.webhookKubeconfig, "authorization-webhook-config-file", "", "kubeconfig of the service that the Webhook mode asks")
	flags.StringVar(&o.webhookVersion, "authorization-webhook-version", "v1beta1", "version of the SubjectAccessReviews sent to the webhook")
	flags.DurationVar(&o.authorizedTTL, "authorization-webhook-cache-authorized-ttl", 5*time.Minute, "how long the webhook's yes is remembered")
	flags.DurationVar(&o.unauthorizedTTL, "authorization-webhook-cache-unauthorized-ttl", 30*time.Second, "how long the webhook's no is remembered")
}

// AllowsEveryone reports whether the flags switch authorization off.
func (o *Options) AllowsEveryone() bool { return slices.Contains(o.modes, "AlwaysAllow") }

// New builds the configured chain. nodeRules are those of the default system:node role.
func New(ctx context.Context, o *Options, reg *rest.Registry, nodeRules []rbacv1.PolicyRule, log *zap.Logger) (*Authorizer, error) {
	if o.configFile != "" && (len(o.modes) > 0 || o.webhookKubeconfig != "") {
		return nil, errors.New("--authorization-config excludes --authorization-mode and --authorization-webhook-config-file")
	}
	z := &Authorizer{rbac: newRBAC()}
	z.rbac.follow(reg) // in every mode, since the check against escalation needs it
	b := builder{Options: o, rbac: z.rbac, node: sync.OnceValue(func() *node { return newNode(reg, nodeRules) })}

	files := slices.DeleteFunc([]string{o.configFile, o.policyFile}, func(file string) bool { return file == "" })
	var err error
	if len(files) > 0 {
		z.modes, err = reload.Watch(ctx, log, b.build, files...)
		return z, err
	}
	modes, err := b.build()
	z.modes = reload.Fixed(modes)
	return z, err
}

type builder struct {
	*Options
	rbac *rbac
	node func() *node
}

func (b builder) build() (*[]mode, error) {
	configs, err := b.authorizers()
	if err != nil {
		return nil, err
	}
	usesABAC := slices.ContainsFunc(configs, func(c apiserver.AuthorizerConfiguration) bool { return c.Type == "ABAC" })
	if usesABAC != (b.policyFile != "") {
		return nil, errors.New("the ABAC mode and --authorization-policy-file go together: give both or neither")
	}
	modes := make([]mode, len(configs))
	for i, config := range configs {
		switch config.Type {
		case "AlwaysAllow":
			modes[i] = alwaysAllow{}
		case "AlwaysDeny":
			modes[i] = alwaysDeny{}
		case "RBAC":
			modes[i] = b.rbac
		case "Node":
			modes[i] = b.node()
		case "ABAC":
			modes[i], err = loadABAC(b.policyFile)
		case "Webhook":
			modes[i], err = newWebhook(config.Name, config.Webhook)
		default:
			err = fmt.Errorf("--authorization-mode: %q is none of %s", config.Type, strings.Join(knownModes, ", "))
		}
		if err != nil {
			return nil, err
		}
	}
	return &modes, nil
}

// authorizers reads the configuration file, or says the same from the flags.
func (o *Options) authorizers() (configs []apiserver.AuthorizerConfiguration, _ error) {
	if o.configFile != "" {
		config, err := serverconfig.Load[apiserver.AuthorizationConfiguration](o.configFile)
		if err != nil {
			return nil, err
		}
		errs := validation.ValidateAuthorizationConfiguration(authorizationcel.NewDefaultCompiler(), nil, config, sets.New(knownModes...), sets.New("Webhook"))
		if len(errs) > 0 {
			return nil, fmt.Errorf("%s: %w", o.configFile, errs.ToAggregate())
		}
		return config.Authorizers, nil
	}
	modes := o.modes
	if len(modes) == 0 {
		modes = []string{"Node", "RBAC"}
	}
	if slices.Contains(modes, "Webhook") != (o.webhookKubeconfig != "") {
		return nil, errors.New("the Webhook mode and --authorization-webhook-config-file go together: give both or neither")
	}
	if o.webhookVersion != "v1" && o.webhookVersion != "v1beta1" {
		return nil, fmt.Errorf("--authorization-webhook-version is %q, and must be v1 or v1beta1", o.webhookVersion)
	}
	// Upstream's flags mean NoOpinion. But a later mode would then allow what the webhook is there to refuse.
	webhook := &apiserver.WebhookConfiguration{
		AuthorizedTTL: metav1.Duration{Duration: o.authorizedTTL}, CacheAuthorizedRequests: o.authorizedTTL > 0,
		UnauthorizedTTL: metav1.Duration{Duration: o.unauthorizedTTL}, CacheUnauthorizedRequests: o.unauthorizedTTL > 0,
		Timeout: metav1.Duration{Duration: 30 * time.Second}, FailurePolicy: apiserver.FailurePolicyDeny,
		SubjectAccessReviewVersion: o.webhookVersion,
		ConnectionInfo:             apiserver.WebhookConnectionInfo{KubeConfigFile: &o.webhookKubeconfig},
	}
	for _, name := range modes {
		configs = append(configs, apiserver.AuthorizerConfiguration{Type: apiserver.AuthorizerType(name), Name: "default", Webhook: webhook})
	}
	return configs, nil
}
