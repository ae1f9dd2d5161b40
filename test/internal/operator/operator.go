// Package operator is a small operator written with controller-runtime, as a
// real client of the extension points: two versions of a kind with a conversion
// webhook, both sorts of admission webhook, a finalizer and leader election.
// It keeps one ConfigMap for each Timer.
package operator

import (
	"context"
	_ "embed"
	"errors"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"
)

// Manifest holds the definition and the webhook configurations, for a Service
// named operator in the default namespace. It lacks the caBundles.
//
//go:embed manifest.yaml
var Manifest string

const finalizer = "operator.example.com/configmap"

// Run serves the webhooks and, while it leads, reconciles.
func Run(ctx context.Context, config *rest.Config, webhooks webhook.Options) error {
	scheme := runtime.NewScheme()
	AddToScheme(scheme)
	if err := corev1.AddToScheme(scheme); err != nil {
		return err
	}
	manager, err := ctrl.NewManager(config, ctrl.Options{
		Scheme: scheme, WebhookServer: webhook.NewServer(webhooks), Metrics: metrics.Options{BindAddress: "0"},
		LeaderElection: true, LeaderElectionID: "operator", LeaderElectionNamespace: "default", LeaderElectionReleaseOnCancel: true,
	})
	if err != nil {
		return err
	}
	if err := ctrl.NewWebhookManagedBy(manager, &timer{}).WithDefaulter(rules{}).WithValidator(rules{}).Complete(); err != nil {
		return err
	}
	if err := ctrl.NewControllerManagedBy(manager).For(&timer{}).Owns(&corev1.ConfigMap{}).Complete(reconciler{manager.GetClient()}); err != nil {
		return err
	}
	return manager.Start(ctx)
}

type rules struct{}

func (rules) Default(_ context.Context, t *timer) error {
	if t.Spec.Seconds == 0 {
		t.Spec.Seconds = 60
	}
	return nil
}

func (rules) ValidateCreate(_ context.Context, t *timer) (admission.Warnings, error) {
	if t.Spec.Seconds < 0 {
		return nil, errors.New("time runs forwards")
	}
	return nil, nil
}

func (r rules) ValidateUpdate(ctx context.Context, _, t *timer) (admission.Warnings, error) {
	return r.ValidateCreate(ctx, t)
}

func (rules) ValidateDelete(context.Context, *timer) (admission.Warnings, error) { return nil, nil }

type reconciler struct{ client.Client }

func (r reconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var t timer
	err := r.Get(ctx, request.NamespacedName, &t)
	if err == nil {
		err = r.reconcile(ctx, &t)
	}
	return ctrl.Result{}, client.IgnoreNotFound(err)
}

func (r reconciler) reconcile(ctx context.Context, t *timer) error {
	child := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: t.Namespace, Name: t.Name}}
	if t.DeletionTimestamp != nil {
		if err := r.Delete(ctx, child); client.IgnoreNotFound(err) != nil {
			return err
		}
		controllerutil.RemoveFinalizer(t, finalizer)
		return r.Update(ctx, t)
	}
	if controllerutil.AddFinalizer(t, finalizer) {
		return r.Update(ctx, t)
	}
	if _, err := controllerutil.CreateOrPatch(ctx, r, child, func() error {
		child.Data = map[string]string{"seconds": strconv.Itoa(t.Spec.Seconds)}
		return ctrl.SetControllerReference(t, child, r.Scheme())
	}); err != nil {
		return err
	}
	t.Status.Ready = true
	return r.Status().Update(ctx, t)
}
