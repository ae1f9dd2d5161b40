# Images, and the local cluster.

.PHONY: images
images:
