/* Preloaded, this makes the hns driver one of openEuler's that offers a reset page. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

/* Where openEuler's struct hns_roce_ib_alloc_ucontext_resp has reset_mmap_key. */
enum { RESET_MMAP_KEY = 48 };

int ioctl(int file, unsigned long request, void *argument)
{
	__typeof__(ioctl) *next = dlsym(RTLD_NEXT, "ioctl");
	const struct ib_uverbs_ioctl_hdr *call = argument;
	int result = next(file, request, argument);

	if (result || request != RDMA_VERBS_IOCTL || call->object_id != UVERBS_OBJECT_DEVICE ||
	    call->method_id != UVERBS_METHOD_GET_CONTEXT)
		return result;
	for (int i = 0; i < call->num_attrs; i++)
		if (call->attrs[i].attr_id == UVERBS_ATTR_UHW_OUT && call->attrs[i].len >= RESET_MMAP_KEY + sizeof(__u64))
			*(__u64 *)(call->attrs[i].data + RESET_MMAP_KEY) = 4096;
	return 0;
}
