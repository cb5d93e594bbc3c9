/*
 * An extension module. It sends a datagram to itself on the first device, and prints the file name of the provider
 * that carried it. Built with DIRECT_VERBS, it also links libmlx5 and libmlx4, and prints what they answer.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <infiniband/mlx4dv.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

#define CHECK(condition)                    \
	do {                                \
		if (!(condition)) {         \
			perror(#condition); \
			exit(EXIT_FAILURE); \
		}                           \
	} while (0)

enum { PORT = 1, GID_INDEX = 3, QKEY = 7, GRH_BYTES = 40 };

/* It has ibv_wr_* if the provider does. Where libibverbs looks for that differs between releases. */
static struct ibv_qp *ready_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr_ex wanted = {
		.qp_type = IBV_QPT_UD,
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = PORT, .qkey = QKEY };
	struct ibv_qp *qp = ibv_create_qp_ex(pd->context, &wanted);

	if (qp)
		CHECK(ibv_qp_to_qp_ex(qp));
	else
		CHECK(qp = ibv_create_qp(pd, (struct ibv_qp_init_attr *)&wanted));
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
	return qp;
}

static void post_send(struct ibv_qp *qp, struct ibv_ah *ah, struct ibv_sge *data)
{
	struct ibv_qp_ex *extended = ibv_qp_to_qp_ex(qp);
	struct ibv_send_wr *refused, wr = {
		.opcode = IBV_WR_SEND,
		.sg_list = data,
		.num_sge = 1,
		.wr.ud = { ah, qp->qp_num, QKEY },
	};

	if (!extended) {
		CHECK(!ibv_post_send(qp, &wr, &refused));
		return;
	}
	ibv_wr_start(extended);
	extended->wr_flags = 0;
	ibv_wr_send(extended);
	ibv_wr_set_ud_addr(extended, ah, qp->qp_num, QKEY);
	ibv_wr_set_sge_list(extended, 1, data);
	CHECK(!ibv_wr_complete(extended));
}

static void send_to_self(struct ibv_context *context)
{
	struct { char sent[8], grh[GRH_BYTES], received[8]; } memory = { .sent = "payload" };
	struct ibv_ah_attr self = { .is_global = 1, .port_num = PORT, .grh = { .sgid_index = GID_INDEX, .hop_limit = 1 } };
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	struct ibv_ah *ah;
	struct ibv_wc wc;
	int polled;

	CHECK(pd = ibv_alloc_pd(context));
	CHECK(cq = ibv_create_cq(context, 2, NULL, NULL, 0));
	CHECK(mr = (ibv_reg_mr)(pd, &memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE));
	CHECK(!ibv_query_gid(context, PORT, GID_INDEX, &self.grh.dgid));
	CHECK(ah = ibv_create_ah(pd, &self));

	struct ibv_qp *qp = ready_qp(pd, cq);
	struct ibv_sge data = { (uintptr_t)memory.sent, sizeof(memory.sent), mr->lkey };
	struct ibv_sge room = { (uintptr_t)memory.grh, GRH_BYTES + sizeof(memory.received), mr->lkey };
	struct ibv_recv_wr *refused, receive = { .sg_list = &room, .num_sge = 1 };

	CHECK(!ibv_post_recv(qp, &receive, &refused));
	post_send(qp, ah, &data);
	while (!(polled = ibv_poll_cq(cq, 1, &wc)))
		;
	CHECK(polled == 1 && wc.status == IBV_WC_SUCCESS && strcmp(memory.received, memory.sent) == 0);
	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_ah(ah) && !ibv_dereg_mr(mr) && !ibv_destroy_cq(cq));
	CHECK(!ibv_dealloc_pd(pd));
}

#ifdef DIRECT_VERBS
static void print_direct_verbs(struct ibv_context *context)
{
	if (strncmp(context->device->name, "mlx5", 4) == 0) {
		struct mlx5dv_context_attr plain = {};
		struct mlx5dv_context answer = {};
		struct ibv_context *second = mlx5dv_open_device(context->device, &plain);

		CHECK(!mlx5dv_query_device(context, &answer));
		printf(", mlx5dv_open_device %s", second ? "works" : "fails");
		CHECK(!second || !ibv_close_device(second));
	} else {
		struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
		struct mlx4dv_context answer = {};
		struct mlx4dv_cq layout = {};
		struct mlx4dv_obj objects = { .cq = { cq, &layout } };

		CHECK(cq && !mlx4dv_query_device(context, &answer));
		printf(", mlx4dv_init_obj %s", !mlx4dv_init_obj(&objects, MLX4DV_OBJ_CQ) && layout.buf.buf ? "works" : "fails");
		CHECK(!ibv_destroy_cq(cq));
	}
}
#endif

void run(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;
	Dl_info provider;

	CHECK(devices);
	if (!devices[0]) {
		puts("no device");
		return;
	}
	CHECK(context = ibv_open_device(devices[0]));
	send_to_self(context);
	CHECK(dladdr(verbs_get_ctx(context)->query_device_ex, &provider));
	printf("%s", strrchr(provider.dli_fname, '/') + 1);
#ifdef DIRECT_VERBS
	print_direct_verbs(context);
#endif
	putchar('\n');
	CHECK(!ibv_close_device(context));
	ibv_free_device_list(devices);
}
