/*
 * Preloaded, this takes away the uverbs ioctls that the release of Linux in OLD_KERNEL lacks:
 * "4.14" has none, "5.4" has none for a context or its event file, and neither it nor "5.9" has those for GIDs.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

static int refusal(const char *release, const struct ib_uverbs_ioctl_hdr *call)
{
	int is_5_4 = strcmp(release, "5.4") == 0;
	int first_missing = is_5_4 ? UVERBS_METHOD_GET_CONTEXT : UVERBS_METHOD_QUERY_GID_TABLE;

	if (strcmp(release, "4.14") == 0)
		return ENOTTY;
	if (call->object_id == UVERBS_OBJECT_DEVICE && call->method_id >= first_missing)
		return EPROTONOSUPPORT;
	return is_5_4 && call->object_id == UVERBS_OBJECT_ASYNC_EVENT ? EPROTONOSUPPORT : 0;
}

int ioctl(int file, unsigned long request, void *argument)
{
	__typeof__(ioctl) *next = dlsym(RTLD_NEXT, "ioctl");
	int error = request == RDMA_VERBS_IOCTL ? refusal(getenv("OLD_KERNEL"), argument) : 0;

	if (!error)
		return next(file, request, argument);
	errno = error;
	return -1;
}
