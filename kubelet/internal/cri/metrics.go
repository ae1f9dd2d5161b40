package cri

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

var (
	byOperation = []string{"operation_type"}

	calls     = prometheus.NewCounterVec(prometheus.CounterOpts{Name: "kubelet_runtime_operations_total", Help: "Calls to the runtime."}, byOperation)
	failures  = prometheus.NewCounterVec(prometheus.CounterOpts{Name: "kubelet_runtime_operations_errors_total", Help: "Calls to the runtime that failed."}, byOperation)
	durations = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "kubelet_runtime_operations_duration_seconds", Help: "Time that calls to the runtime took.", Buckets: prometheus.ExponentialBuckets(0.005, 2.5, 14),
	}, byOperation)
	relists = prometheus.NewHistogram(prometheus.HistogramOpts{Name: "kubelet_pleg_relist_duration_seconds", Help: "Time to list all sandboxes and containers."})
)

// Metrics returns this package's collectors.
func Metrics() []prometheus.Collector {
	return []prometheus.Collector{calls, failures, durations, relists}
}

// operations are upstream's names for the runtime's methods.
var operations = map[string]string{
	runtimeapi.RuntimeService_Version_FullMethodName:                  "version",
	runtimeapi.RuntimeService_Status_FullMethodName:                   "status",
	runtimeapi.RuntimeService_UpdateRuntimeConfig_FullMethodName:      "update_runtime_config",
	runtimeapi.RuntimeService_RunPodSandbox_FullMethodName:            "run_podsandbox",
	runtimeapi.RuntimeService_StopPodSandbox_FullMethodName:           "stop_podsandbox",
	runtimeapi.RuntimeService_RemovePodSandbox_FullMethodName:         "remove_podsandbox",
	runtimeapi.RuntimeService_PodSandboxStatus_FullMethodName:         "podsandbox_status",
	runtimeapi.RuntimeService_ListPodSandbox_FullMethodName:           "list_podsandbox",
	runtimeapi.RuntimeService_CreateContainer_FullMethodName:          "create_container",
	runtimeapi.RuntimeService_StartContainer_FullMethodName:           "start_container",
	runtimeapi.RuntimeService_StopContainer_FullMethodName:            "stop_container",
	runtimeapi.RuntimeService_RemoveContainer_FullMethodName:          "remove_container",
	runtimeapi.RuntimeService_ListContainers_FullMethodName:           "list_containers",
	runtimeapi.RuntimeService_ContainerStatus_FullMethodName:          "container_status",
	runtimeapi.RuntimeService_UpdateContainerResources_FullMethodName: "update_container",
	runtimeapi.RuntimeService_ReopenContainerLog_FullMethodName:       "reopen_container_log",
	runtimeapi.RuntimeService_ListContainerStats_FullMethodName:       "list_container_stats",
	runtimeapi.RuntimeService_ExecSync_FullMethodName:                 "exec_sync",
	runtimeapi.RuntimeService_Exec_FullMethodName:                     "exec",
	runtimeapi.RuntimeService_Attach_FullMethodName:                   "attach",
	runtimeapi.RuntimeService_PortForward_FullMethodName:              "port_forward",
	runtimeapi.ImageService_ListImages_FullMethodName:                 "list_images",
	runtimeapi.ImageService_ImageStatus_FullMethodName:                "image_status",
	runtimeapi.ImageService_PullImage_FullMethodName:                  "pull_image",
	runtimeapi.ImageService_RemoveImage_FullMethodName:                "remove_image",
	runtimeapi.ImageService_ImageFsInfo_FullMethodName:                "image_fs_info",
}

// measure passes over the calls to plugins, which use Dial too.
func measure(method string, start time.Time, err error) {
	operation, ok := operations[method]
	if !ok {
		return
	}
	calls.WithLabelValues(operation).Inc()
	durations.WithLabelValues(operation).Observe(time.Since(start).Seconds())
	// The series is there before the first failure, or no rate would show that one.
	if failed := failures.WithLabelValues(operation); err != nil {
		failed.Inc()
	}
}
