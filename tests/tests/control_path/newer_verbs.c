/*
 * Uses each flag, mask bit and verb that verbs.h gained from release 45 to 65, and prints a line for each answer.
 * The emulated kernel lacks the newest methods. With an argument, this program answers those, and prints what they get.
 */
#include "common.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

enum { BYTES = 8192, NEW_HANDLE = 77, SPEED = 4000 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static char *memory;
static int is_newer_kernel, allocations;

static int by_id(const void *one, const void *other)
{
	return ((const struct ib_uverbs_attr *)one)->attr_id - ((const struct ib_uverbs_attr *)other)->attr_id;
}

static void print_attribute(const struct ib_uverbs_attr *attr)
{
	printf(" [%d: %d bytes, enum %d, ", attr->attr_id, attr->len, attr->attr_data.enum_data.elem_id);
	if (attr->data == (uintptr_t)memory)
		printf("the memory]");
	else if (attr->data > UINT32_MAX)
		printf("a pointer]");
	else if (attr->len == 0 && attr->attr_id != 0 && attr->data == pd->handle && !attr->attr_data.enum_data.elem_id)
		printf("the PD]");
	else
		printf("%llu]", attr->data);
}

int ioctl(int file, unsigned long request, void *argument)
{
	__typeof__(ioctl) *next = dlsym(RTLD_NEXT, "ioctl");
	struct ib_uverbs_ioctl_hdr *call = argument;
	struct ib_uverbs_attr sorted[16];

	if (!is_newer_kernel || request != RDMA_VERBS_IOCTL)
		return next(file, request, argument);
	CHECK(call->num_attrs <= COUNT(sorted));
	qsort(memcpy(sorted, call->attrs, call->num_attrs * sizeof *sorted), call->num_attrs, sizeof *sorted, by_id);
	printf("method %d of object %d:", call->method_id, call->object_id);
	for (int i = 0; i < call->num_attrs; i++) {
		struct ib_uverbs_attr *attr = &call->attrs[i];

		print_attribute(&sorted[i]);
		if (attr->attr_id == 0 && attr->len == 0)
			attr->data = NEW_HANDLE;
		else if (call->object_id == UVERBS_OBJECT_DEVICE && attr->data > UINT32_MAX)
			*(uint64_t *)attr->data = SPEED;
	}
	printf("\n");
	return 0;
}

/* Prints whether a constructor worked, and passes its result on. */
static void *created(const char *call, unsigned detail, void *object)
{
	if (object)
		printf("%s %#x: done\n", call, detail);
	else
		printf("%s %#x: errno %d\n", call, detail, errno);
	errno = 0;
	return object;
}

static void registered(const char *call, unsigned detail, struct ibv_mr *mr)
{
	if (created(call, detail, mr))
		CHECK(mr->length == BYTES && ibv_dereg_mr(mr) == 0);
}

static struct ibv_qp *create_qp(struct ibv_pd *domain, uint64_t send_ops)
{
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 4, 4, 1, 1, 0 }, .pd = domain,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (send_ops ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0), .send_ops_flags = send_ops,
	};

	return ibv_create_qp_ex(context, &attr);
}

static void *allocate(struct ibv_pd *domain, void *argument, size_t bytes, size_t alignment, uint64_t type)
{
	(void)domain, (void)argument, (void)type;
	allocations++;
	return aligned_alloc(alignment, (bytes + alignment - 1) / alignment * alignment);
}

static void release(struct ibv_pd *domain, void *argument, void *buffer, uint64_t type)
{
	(void)domain, (void)argument, (void)type;
	allocations--;
	free(buffer);
}

static void buffers(const char *call, struct ibv_pd *domain)
{
	struct ibv_buf *buffer;
	char *start;

	if (created(call, 0, ibv_alloc_buf(domain, 0, &buffer)))
		ibv_free_buf(buffer);
	CHECK(start = ibv_alloc_buf(domain, 2 * BYTES, &buffer));
	CHECK((uintptr_t)start % getpagesize() == 0);
	memset(start, 1, 2 * BYTES);
	printf("%s: %d from the allocator\n", call, allocations);
	CHECK(ibv_export_buf_dmabuf_fd(buffer) == -1 && errno == ENODATA);
	registered("reg_buf_mr at offset", 100, ibv_reg_buf_mr(domain, buffer, start + 100, BYTES, IBV_ACCESS_LOCAL_WRITE));
	registered("reg_buf_mr past the end, at offset", BYTES + 1, ibv_reg_buf_mr(domain, buffer, start + BYTES + 1, BYTES, 0));
	ibv_free_buf(buffer);
	CHECK(allocations == 0);
}

static void parent_domains(void)
{
	struct ibv_parent_domain_init_attr attr = { .pd = pd, .alloc = allocate, .free = release };
	struct ibv_pd *parent;
	struct ibv_qp *qp;

	attr.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
	if ((parent = created("alloc_parent_domain", attr.comp_mask, ibv_alloc_parent_domain(context, &attr)))) {
		CHECK(qp = create_qp(parent, 0));
		CHECK(ibv_destroy_qp(qp) == 0 && ibv_dealloc_pd(parent) == 0);
	}
	attr.comp_mask <<= 1;
	created("alloc_parent_domain", attr.comp_mask, ibv_alloc_parent_domain(context, &attr));
	attr.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS;
	if (strstr(context->device->name, "mlx5")) {
		CHECK(parent = ibv_alloc_parent_domain(context, &attr));
		buffers("alloc_buf with an allocator", parent);
	}
}

static void regions(void)
{
	struct ibv_mr_init_attr attr = { .length = BYTES, .addr = memory, .iova = 1 << 20, .fd = memfd_create("dma-buf", 0) };

	CHECK(ftruncate(attr.fd, BYTES) == 0);
	/* IOVA, ADDR, FD and FD_OFFSET. */
	for (attr.comp_mask = 0; attr.comp_mask < IBV_REG_MR_MASK_DMAH; attr.comp_mask++)
		registered("reg_mr_ex", attr.comp_mask, ibv_reg_mr_ex(pd, &attr));
	for (int access = IBV_ACCESS_FLUSH_GLOBAL; access <= IBV_ACCESS_FLUSH_PERSISTENT; access <<= 1)
		registered("reg_mr with access", access, ibv_reg_mr(pd, memory, BYTES, access));
}

static void queue_pairs(void)
{
	struct ibv_send_wr flush = { .opcode = IBV_WR_FLUSH }, *bad;
	struct ibv_qp_attr attr = { .qp_access_flags = IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT };
	struct ibv_qp *qp;

	created("create_qp_ex for", IBV_QP_EX_WITH_FLUSH, create_qp(pd, IBV_QP_EX_WITH_FLUSH));
	CHECK(qp = create_qp(pd, 0));
	connect_to_itself(qp);
	printf("modify_qp to allow flushes: %d\n", ibv_modify_qp(qp, &attr, IBV_QP_ACCESS_FLAGS));
	printf("post_send of a flush: %d\n", ibv_post_send(qp, &flush, &bad));
	for (uint32_t flags = 0; flags <= 2 * IBV_QUERY_QP_DATA_IN_ORDER_DEVICE_ONLY; flags++)
		printf("query_qp_data_in_order %#x: %d\n", flags, ibv_query_qp_data_in_order(qp, IBV_WR_RDMA_WRITE, flags));
}

static void port_and_counters(void)
{
	struct ibv_comp_cntr_caps caps;
	struct ibv_port_attr port;

	memset(&port, 0xff, sizeof port);
	CHECK(ibv_query_port(context, 1, &port) == 0);
	printf("query_port: active_speed_ex %u, port_cap_flags2 %#x\n", port.active_speed_ex, port.port_cap_flags2);
	printf("query_comp_cntr_caps: %d\n", ibv_query_comp_cntr_caps(context, &caps));
	created("create_comp_cntr", 0, ibv_create_comp_cntr(context, &(struct ibv_comp_cntr_init_attr){ 0 }));
}

/* The verbs that need a kernel after Linux 6.12. */
static void newest_methods(struct ibv_dm *dm)
{
	struct ibv_dmah_init_attr attr = { .cpu_id = 1, .ph = 2, .tph_mem_type = IBV_TPH_MEM_TYPE_PM };
	struct ibv_mr_init_attr region = { .length = BYTES, .addr = memory, .iova = 1 << 20, .fd = 9, .fd_offset = 4096 };
	uint64_t speed = 0;
	int result;

	for (attr.comp_mask = 0; attr.comp_mask <= 2 * IBV_DMAH_INIT_ATTR_MASK_TPH_MEM_TYPE; attr.comp_mask++) {
		if (!(region.dmah = created("alloc_dmah", attr.comp_mask, ibv_alloc_dmah(context, &attr))))
			continue;
		region.comp_mask = IBV_REG_MR_MASK_DMAH | IBV_REG_MR_MASK_ADDR;
		registered("reg_mr_ex", region.comp_mask, ibv_reg_mr_ex(pd, &region));
		region.comp_mask = IBV_REG_MR_MASK_DMAH | IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA;
		registered("reg_mr_ex", region.comp_mask, ibv_reg_mr_ex(pd, &region));
		CHECK(ibv_dealloc_dmah(region.dmah) == 0);
	}
	result = ibv_query_port_speed(context, 1, &speed);
	printf("query_port_speed: %d, %lu\n", result, speed);
	if (dm) {
		result = ibv_dm_export_dmabuf_fd(dm);
		printf("dm_export_dmabuf_fd: %d, errno %d\n", result, result < 0 ? errno : 0);
	}
}

int main(int argc, char **argv)
{
	struct ibv_dm *dm;

	context = open_first_device();
	CHECK((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 8, NULL, NULL, 0)));
	CHECK(memory = aligned_alloc(BYTES, BYTES));
	dm = ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){ .length = 4096 });

	if (argc > 1) {
		printf("%s\n", argv[1]);
		is_newer_kernel = 1;
	} else {
		buffers("alloc_buf", pd);
		parent_domains();
		regions();
		queue_pairs();
		port_and_counters();
	}
	newest_methods(dm);
	return 0;
}
