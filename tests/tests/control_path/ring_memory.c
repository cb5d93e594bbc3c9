/* A ring's pages are written before the kernel pins them, and go back to the system when the ring is freed. */
#include "common.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

enum { CQS = 512, KEPT_ONE_IN = 64, ENTRIES = 1023 };

/* At least this much of the ring that is being created must be checked. 0 while none is. */
static size_t ring_bytes;
static int rings_checked;

/* A page that was only read is the shared zero page, which is present but not exclusive. */
static void check_written(uintptr_t start, size_t bytes)
{
	const uint64_t present_and_exclusive = 1ull << 63 | 1ull << 56;
	int pagemap = open("/proc/self/pagemap", O_RDONLY);
	size_t page = getpagesize();

	for (uintptr_t index = start / page; index * page < start + bytes; index++) {
		uint64_t entry;

		CHECK(pread(pagemap, &entry, sizeof entry, index * sizeof entry) == sizeof entry);
		CHECK((entry & present_and_exclusive) == present_and_exclusive);
	}
	close(pagemap);
}

/* Each driver's command to create a queue starts with the addresses of its ring and of its doorbell record. */
int ioctl(int file, unsigned long request, void *argument)
{
	__typeof__(ioctl) *next = dlsym(RTLD_NEXT, "ioctl");
	const struct ib_uverbs_ioctl_hdr *call = argument;

	for (int i = 0; ring_bytes && request == RDMA_VERBS_IOCTL && i < call->num_attrs; i++)
		if (call->attrs[i].attr_id == UVERBS_ATTR_UHW_IN && call->attrs[i].len >= 2 * sizeof(uint64_t)) {
			const uint64_t *addresses = (void *)call->attrs[i].data;

			check_written(addresses[0], ring_bytes);
			check_written(addresses[1], 4);
			rings_checked++;
		}
	return next(file, request, argument);
}

static long resident_kib(void)
{
	FILE *status = fopen("/proc/self/status", "r");
	char line[200];
	long kib = -1;

	while (fgets(line, sizeof line, status))
		sscanf(line, "RssAnon: %ld", &kib);
	fclose(status);
	return kib;
}

/* No CQE has less than 32 bytes. */
static struct ibv_cq *create_cq(struct ibv_context *context)
{
	struct ibv_cq *cq;

	ring_bytes = 32 * ENTRIES;
	CHECK(cq = ibv_create_cq(context, ENTRIES, NULL, NULL, 0));
	return cq;
}

int main(void)
{
	static struct ibv_cq *cqs[CQS];
	struct ibv_context *context = open_first_device();
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .cap = { ENTRIES, ENTRIES, 1, 1, 0 } };
	long before = resident_kib(), all, few;

	for (int i = 0; i < CQS; i++)
		cqs[i] = create_cq(context);
	all = resident_kib() - before;
	for (int i = 0; i < CQS; i++)
		if (i % KEPT_ONE_IN)
			CHECK(ibv_destroy_cq(cqs[i]) == 0);
	few = resident_kib() - before;
	printf("%d CQs take %ld KiB, and the %d that are left %ld KiB\n", CQS, all, CQS / KEPT_ONE_IN, few);
	/* Up to 8 MiB of freed rings are kept for reuse, and the emulator and the objects take some heap. */
	CHECK(few <= all / KEPT_ONE_IN + (8 + 2) * 1024);

	/* These get pages that were given back. */
	for (int i = 0; i < CQS / 2; i++)
		init.send_cq = init.recv_cq = create_cq(context);
	ring_bytes = (64 + 16) * ENTRIES;
	CHECK(ibv_create_qp(pd, &init));
	ring_bytes = 16 * ENTRIES;
	CHECK(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { .max_wr = ENTRIES, .max_sge = 1 } }));
	CHECK(rings_checked == CQS + CQS / 2 + 2);
	return 0;
}
