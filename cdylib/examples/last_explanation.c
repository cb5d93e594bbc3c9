/*
 * Puts ferroce's explanation in a program's own log. The program also runs where there is no ferroce.
 *
 *     cc -I cdylib/include cdylib/examples/last_explanation.c -libverbs -ldl
 *     FERROCE_LOG=off ferroce run -- ./a.out
 */
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include <ferroce.h>
#include <infiniband/verbs.h>

/* Why the last call on `context` failed, as well as its provider can say. */
static const char *explanation(struct ibv_context *context, int error)
{
	void *ferroce = dlopen("libferroce.so", RTLD_LAZY | RTLD_NOLOAD);
	const char *text = NULL;

	if (ferroce) {
		__typeof__(ferroce_drives) *drives = dlsym(ferroce, "ferroce_drives");
		__typeof__(ferroce_last_explanation) *last = dlsym(ferroce, "ferroce_last_explanation");

		if (drives(context))
			text = last();
		dlclose(ferroce);
	}
	return text ? text : strerror(error);
}

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && devices[0] ? ibv_open_device(devices[0]) : NULL;
	struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;
	/* The mistake: on RoCE, an address needs a GRH. */
	struct ibv_ah_attr address = { .port_num = 1, .is_global = 0 };
	struct ibv_ah *ah;

	if (!pd) {
		fprintf(stderr, "no RDMA device can be opened\n");
		return 1;
	}
	ah = ibv_create_ah(pd, &address);
	if (ah)
		ibv_destroy_ah(ah);
	else
		printf("my log: ibv_create_ah: %s\n", explanation(context, errno));

	ibv_dealloc_pd(pd);
	ibv_close_device(context);
	ibv_free_device_list(devices);
	return 0;
}
