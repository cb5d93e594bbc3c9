/* Preloaded, it keeps RDMA_CM_EVENT_DISCONNECTED from a program whose event channel does not block. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/rdma_cma.h>

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	int (*real)(struct rdma_event_channel *, struct rdma_cm_event **) = dlsym(RTLD_NEXT, "rdma_get_cm_event");
	int result;

	while (!(result = real(channel, event)) && (*event)->event == RDMA_CM_EVENT_DISCONNECTED)
		rdma_ack_cm_event(*event);
	return result;
}
