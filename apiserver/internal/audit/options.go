package audit

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/spf13/pflag"
	"go.uber.org/zap"
	"gopkg.in/natefinch/lumberjack.v2"
	auditapi "k8s.io/apiserver/pkg/apis/audit"
	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"
	"k8s.io/apiserver/pkg/apis/audit/validation"
	auditpolicy "k8s.io/apiserver/pkg/audit"
	"k8s.io/apiserver/pkg/audit/policy"

	"kermo.dev/apiserver/internal/callout"
	"kermo.dev/apiserver/internal/reload"
	"kermo.dev/apiserver/internal/rest"
	"kermo.dev/apiserver/internal/serverconfig"
)

const webhookTimeout = 10 * time.Second

// Options are the --audit-* flags.
type Options struct {
	policyFile, webhookFile, format string
	file                            lumberjack.Logger
	log, webhook                    sinkOptions
}

type sinkOptions struct {
	mode, version                string
	bufferSize, batchSize        int
	batchWait, backoff           time.Duration
	throttle, truncate           bool
	throttleQPS                  float32
	throttleBurst                int
	maxEventBytes, maxBatchBytes int
}

// AddFlags registers the flags.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.StringVar(&o.policyFile, "audit-policy-file", "", "audit Policy file: what to record of which requests")
	flags.StringVar(&o.file.Filename, "audit-log-path", "", `file for audit events, or "-" for standard output`)
	flags.StringVar(&o.format, "audit-log-format", "json", "format of the audit log; only json is supported")
	flags.IntVar(&o.file.MaxSize, "audit-log-maxsize", 100, "megabytes at which the audit log is rotated")
	flags.IntVar(&o.file.MaxBackups, "audit-log-maxbackup", 0, "rotated audit logs to keep; 0 keeps all")
	flags.IntVar(&o.file.MaxAge, "audit-log-maxage", 0, "days to keep a rotated audit log; 0 keeps it for ever")
	flags.BoolVar(&o.file.Compress, "audit-log-compress", false, "gzip rotated audit logs")
	flags.StringVar(&o.webhookFile, "audit-webhook-config-file", "", "kubeconfig of a service that takes audit events")
	flags.DurationVar(&o.webhook.backoff, "audit-webhook-initial-backoff", 10*time.Second, "pause before a failed batch is sent again")

	o.log.addFlags(flags, "audit-log-", sinkOptions{mode: modeBlocking, batchSize: 1})
	o.webhook.addFlags(flags, "audit-webhook-", sinkOptions{
		mode: modeBatch, batchSize: 400, batchWait: 30 * time.Second, throttle: true, throttleQPS: 10, throttleBurst: 15,
	})
}

func (o *sinkOptions) addFlags(flags *pflag.FlagSet, prefix string, defaults sinkOptions) {
	flags.StringVar(&o.mode, prefix+"mode", defaults.mode, "batch, blocking, or blocking-strict, which refuses a request that cannot be recorded")
	flags.StringVar(&o.version, prefix+"version", auditv1.SchemeGroupVersion.String(), "API version of the events")
	flags.IntVar(&o.bufferSize, prefix+"batch-buffer-size", 10000, "events that may wait for a batch")
	flags.IntVar(&o.batchSize, prefix+"batch-max-size", defaults.batchSize, "events in a batch")
	flags.DurationVar(&o.batchWait, prefix+"batch-max-wait", defaults.batchWait, "how long a batch waits to fill up")
	flags.BoolVar(&o.throttle, prefix+"batch-throttle-enable", defaults.throttle, "limit the rate of batches")
	flags.Float32Var(&o.throttleQPS, prefix+"batch-throttle-qps", defaults.throttleQPS, "batches a second")
	flags.IntVar(&o.throttleBurst, prefix+"batch-throttle-burst", defaults.throttleBurst, "batches in a burst")
	flags.BoolVar(&o.truncate, prefix+"truncate-enabled", false, "leave the bodies out of events that are too large")
	flags.IntVar(&o.maxEventBytes, prefix+"truncate-max-event-size", 100<<10, "bytes at which an event is too large")
	flags.IntVar(&o.maxBatchBytes, prefix+"truncate-max-batch-size", 10<<20, "bytes at which a batch is sent")
}

func (o *sinkOptions) check(prefix string) error {
	switch {
	case o.mode != modeBatch && o.mode != modeBlocking && o.mode != modeStrict:
		return fmt.Errorf("%smode is %q, and must be batch, blocking or blocking-strict", prefix, o.mode)
	case o.version != auditv1.SchemeGroupVersion.String():
		return fmt.Errorf("%sversion must be %s", prefix, auditv1.SchemeGroupVersion)
	case o.bufferSize < 1 || o.batchSize < 1 || o.throttle && (o.throttleQPS <= 0 || o.throttleBurst < 1):
		return fmt.Errorf("the %sbatch-* sizes and rates must be positive", prefix)
	case o.maxBatchBytes <= o.maxEventBytes:
		return fmt.Errorf("%struncate-max-batch-size must exceed %struncate-max-event-size", prefix, prefix)
	}
	return nil
}

// New opens the sinks. It returns nil if nothing is to be audited.
func New(ctx context.Context, o *Options, reg *rest.Registry, log *zap.Logger) (*Auditor, error) {
	if hasSink := o.file.Filename != "" || o.webhookFile != ""; !hasSink || o.policyFile == "" {
		if hasSink || o.policyFile != "" {
			log.Warn("nothing is audited: that takes --audit-policy-file, and --audit-log-path or --audit-webhook-config-file")
		}
		return nil, nil
	}
	if err := errors.Join(o.log.check("--audit-log-"), o.webhook.check("--audit-webhook-")); err != nil {
		return nil, err
	}
	rules, err := reload.Watch(ctx, log, o.loadPolicy, o.policyFile)
	if err != nil {
		return nil, err
	}
	a := &Auditor{policy: rules, registry: reg}
	for _, open := range []func() (*sink, error){o.openLog, o.openWebhook} {
		s, err := open()
		if err != nil {
			return nil, err
		} else if s != nil {
			s.log, s.buffer, s.complaint.Interval = log, make(chan json.RawMessage, s.bufferSize), time.Minute
			a.sinks = append(a.sinks, s)
		}
	}
	return a, nil
}

// Run sends the batches. When ctx ends it sends what is left, and returns.
func (a *Auditor) Run(ctx context.Context) {
	var sinks sync.WaitGroup
	for _, s := range a.sinks {
		sinks.Go(func() { s.run(ctx) })
	}
	sinks.Wait()
}

func (o *Options) loadPolicy() (*auditpolicy.PolicyRuleEvaluator, error) {
	config, err := serverconfig.Load[auditapi.Policy](o.policyFile)
	if err != nil {
		return nil, err
	}
	if errs := validation.ValidatePolicy(config); len(errs) > 0 {
		return nil, fmt.Errorf("%s: %w", o.policyFile, errs.ToAggregate())
	}
	if len(config.Rules) == 0 {
		return nil, fmt.Errorf("%s: the policy has no rules", o.policyFile)
	}
	return new(policy.NewPolicyRuleEvaluator(config)), nil
}

func (o *Options) openLog() (*sink, error) {
	var out io.Writer = &o.file
	switch {
	case o.file.Filename == "":
		return nil, nil
	case o.format != "json":
		return nil, fmt.Errorf("--audit-log-format is %q, and only json is supported", o.format)
	case o.file.Filename == "-":
		out = os.Stdout
	}
	if _, err := out.Write(nil); err != nil {
		return nil, fmt.Errorf("--audit-log-path %s: %w", o.file.Filename, err)
	}
	return &sink{name: "log", sinkOptions: o.log, deliver: func(_ context.Context, lines []json.RawMessage) (err error) {
		for _, line := range lines { // one write each, so that lines neither mix nor straddle a rotation
			_, failure := out.Write(append(line[:len(line):len(line)], '\n'))
			err = errors.Join(err, failure)
		}
		return err
	}}, nil
}

func (o *Options) openWebhook() (*sink, error) {
	if o.webhookFile == "" {
		return nil, nil
	}
	remote, err := callout.New(o.webhookFile, webhookTimeout)
	return &sink{name: "webhook", sinkOptions: o.webhook, deliver: func(ctx context.Context, lines []json.RawMessage) error {
		return remote.Post(ctx, struct {
			APIVersion string            `json:"apiVersion"`
			Kind       string            `json:"kind"`
			Items      []json.RawMessage `json:"items"`
		}{o.webhook.version, "EventList", lines}, nil)
	}}, err
}
