package config

// rule says why a setting has no effect.
type rule struct {
	why      string
	harmless []string // values, as fmt prints them, that ask for what happens anyway
	refuse   bool
}

const (
	ownCgroups = "only the pods' cgroups are managed; confine the daemons with their systemd units"
	noPinning  = "containers are not pinned to processors or NUMA nodes"
	noURL      = "static pods come from staticPodPath only"
	lacking    = "kermo-kubelet lacks this feature"
)

// inert holds the settings of KubeletConfiguration that Kermo does not act on. The rest it does.
var inert = map[string]rule{
	"configMapAndSecretChangeDetectionStrategy": {why: "mounted objects are always watched", harmless: []string{"Watch"}},
	"imagePullCredentialsVerificationPolicy":    {why: "any pod may use an image that is on the node", harmless: []string{"NeverVerify"}, refuse: true},
	"preloadedImagesVerificationAllowlist":      {why: "any pod may use an image that is on the node"},

	"containerLogMaxWorkers":         {why: "one worker rotates logs", harmless: []string{"1"}},
	"contentType":                    {why: "the API is spoken in protobuf", harmless: []string{"application/vnd.kubernetes.protobuf"}},
	"cpuManagerPolicy":               {why: noPinning, harmless: []string{"none"}},
	"cpuManagerPolicyOptions":        {why: noPinning},
	"cpuManagerReconcilePeriod":      {why: noPinning},
	"defaultPodSysctls":              {why: lacking, refuse: true},
	"enableContentionProfiling":      {why: lacking},
	"enableControllerAttachDetach":   {why: "volumes are always attached by the controller", harmless: []string{"true"}},
	"enableSystemLogHandler":         {why: "the node's own logs are not served", harmless: []string{"false"}},
	"enableSystemLogQuery":           {why: "the node's own logs are not served", harmless: []string{"false"}},
	"eventBurst":                     {why: "events are written one at a time"},
	"eventRecordQPS":                 {why: "events are written one at a time", harmless: []string{"0"}},
	"hairpinMode":                    {why: "the network plugin sets hairpin mode"},
	"httpCheckFrequency":             {why: noURL},
	"iptablesDropBit":                {why: "the kubelet writes no packet rules"},
	"iptablesMasqueradeBit":          {why: "the kubelet writes no packet rules"},
	"kernelMemcgNotification":        {why: "memory is polled"},
	"kubeReservedCgroup":             {why: ownCgroups},
	"kubeletCgroups":                 {why: ownCgroups},
	"logging.format":                 {why: "use --logging-format", harmless: []string{"text"}},
	"logging.vmodule":                {why: "there is one verbosity"},
	"makeIPTablesUtilChains":         {why: "the kubelet writes no packet rules", harmless: []string{"false"}},
	"maxOpenFiles":                   {why: "set LimitNOFILE in the kubelet's unit"},
	"memoryManagerPolicy":            {why: noPinning, harmless: []string{"None"}},
	"memoryReservationPolicy":        {why: lacking, harmless: []string{"None"}},
	"memorySwap.swapBehavior":        {why: "containers get no swap", harmless: []string{"NoSwap"}},
	"memoryThrottlingFactor":         {why: lacking},
	"protectKernelDefaults":          {why: "the kubelet never changes or checks the host's sysctls"},
	"qosReserved":                    {why: lacking},
	"readOnlyPort":                   {why: "there is no port without authentication"},
	"registryBurst":                  {why: "pulls are bounded by maxParallelImagePulls"},
	"registryPullQPS":                {why: "pulls are bounded by maxParallelImagePulls", harmless: []string{"0"}},
	"reservedMemory":                 {why: noPinning},
	"reservedSystemCPUs":             {why: noPinning + "; reserve processor time with systemReserved"},
	"runOnce":                        {why: lacking},
	"showHiddenMetricsForVersion":    {why: "no metrics are hidden"},
	"staticPodURL":                   {why: noURL},
	"staticPodURLHeader":             {why: noURL},
	"streamingConnectionIdleTimeout": {why: "the runtime ends idle streams"},
	"syncFrequency":                  {why: "pods are synced when something changes"},
	"systemCgroups":                  {why: ownCgroups},
	"systemReservedCgroup":           {why: ownCgroups},
	"tlsCurvePreferences":            {why: "Go's default curves are used", refuse: true},
	"topologyManagerPolicy":          {why: noPinning, harmless: []string{"none"}},
	"topologyManagerPolicyOptions":   {why: noPinning},
	"topologyManagerScope":           {why: noPinning, harmless: []string{"container"}},
	"tracing":                        {why: lacking},
	"userNamespaces":                 {why: "pods with hostUsers: false are refused"},
	"volumePluginDir":                {why: "FlexVolume is not supported"},
}
