/*
 * Preloaded, this spoils a provider, to show that `ferroce selftest` can fail. FAULT says how, and FAULTY whose:
 * it is part of the name of the provider's file.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <infiniband/verbs.h>

static struct ibv_context_ops real;

static int is(const char *fault)
{
	return strcmp(getenv("FAULT"), fault) == 0;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	if (wr->opcode == IBV_WR_RDMA_READ && qp->qp_type == IBV_QPT_RC && wr->num_sge == 3) {
		if (is("address"))
			wr->wr.rdma.remote_addr++;
		if (is("stray"))
			wr->sg_list[2].length++;
		if (is("key"))
			wr->sg_list[1].lkey = ~0u;
		if (is("lost"))
			return 0;
		if (is("crash"))
			raise(SIGKILL);
		if (is("hang"))
			pause();
	}
	return real.post_send(qp, wr, bad);
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
	int count = real.poll_cq(cq, room, wc);

	if (count > 0 && wc->opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
		if (is("immediate"))
			wc->imm_data ^= 1;
		if (is("flags"))
			wc->wc_flags |= IBV_WC_IP_CSUM_OK;
	}
	return count;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	__typeof__(ibv_open_device) *next = dlsym(RTLD_NEXT, "ibv_open_device");
	struct ibv_context *context = next(device);
	Dl_info provider;

	if (context && dladdr(verbs_get_ctx(context)->query_device_ex, &provider) &&
	    strstr(strrchr(provider.dli_fname, '/'), getenv("FAULTY"))) {
		real = context->ops;
		context->ops.post_send = post_send;
		context->ops.poll_cq = poll_cq;
		if (is("lacks"))
			verbs_get_ctx(context)->open_xrcd = NULL;
	}
	return context;
}
