// Command operator runs the tests' operator in a pod, with its serving certificate in /certs.
package main

import (
	"log"
	"log/slog"

	"github.com/go-logr/logr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"kermo.dev/test/internal/operator"
)

func main() {
	ctrl.SetLogger(logr.FromSlogHandler(slog.Default().Handler()))
	if err := operator.Run(ctrl.SetupSignalHandler(), ctrl.GetConfigOrDie(), webhook.Options{CertDir: "/certs"}); err != nil {
		log.Fatal(err)
	}
}
