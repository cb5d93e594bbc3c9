/* Preloaded, this makes the card one without atomics: it reports none, and refuses a QP the right to them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stddef.h>

#include <infiniband/verbs.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

static __u64 attribute(const struct ib_uverbs_ioctl_hdr *call, int id)
{
	for (int i = 0; i < call->num_attrs; i++)
		if (call->attrs[i].attr_id == id)
			return call->attrs[i].data;
	return 0;
}

/* The extended form of a command starts like the plain one, and so does its answer. */
static int is_command(const struct ib_uverbs_ioctl_hdr *call, __u64 command)
{
	return call->object_id == UVERBS_OBJECT_DEVICE && call->method_id == UVERBS_METHOD_INVOKE_WRITE &&
	       (attribute(call, UVERBS_ATTR_WRITE_CMD) & IB_USER_VERBS_CMD_COMMAND_MASK) == command;
}

int ioctl(int file, unsigned long request, void *call)
{
	__typeof__(ioctl) *next = dlsym(RTLD_NEXT, "ioctl");
	int result;

	if (request == RDMA_VERBS_IOCTL && is_command(call, IB_USER_VERBS_CMD_MODIFY_QP)) {
		const struct ib_uverbs_modify_qp *change = (void *)attribute(call, UVERBS_ATTR_CORE_IN);

		if (change->attr_mask & IBV_QP_ACCESS_FLAGS && change->qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC) {
			errno = EOPNOTSUPP;
			return -1;
		}
	}
	result = next(file, request, call);
	if (result == 0 && request == RDMA_VERBS_IOCTL && is_command(call, IB_USER_VERBS_CMD_QUERY_DEVICE))
		((struct ib_uverbs_query_device_resp *)attribute(call, UVERBS_ATTR_CORE_OUT))->atomic_cap = IBV_ATOMIC_NONE;
	return result;
}
