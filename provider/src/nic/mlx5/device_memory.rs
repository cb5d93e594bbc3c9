//! Memory on the NIC (MEMIC).

use ferroce_kernel_abi::mlx5::*;
use ferroce_kernel_abi::uverbs::{UVERBS_ATTR_ALLOC_DM_HANDLE, UVERBS_OBJECT_DM};
use ferroce_verbs_abi::ibv_alloc_dm_attr;

use super::{DeviceMemory, Mlx5};
use crate::device::Device;
use crate::hw::{Access, page_size};
use crate::uverbs::{Kind, Owned};
use crate::{Error, Result, decline};

pub fn alloc(nic: &Mlx5, wanted: &ibv_alloc_dm_attr) -> Result<(Owned, DeviceMemory)> {
    let (device, bytes, most) = (nic.device, wanted.length, nic.most_device_memory);
    if most == 0 {
        return Err(Error::UNSUPPORTED);
    }
    if bytes as u64 > most {
        return Err(decline!(
            device,
            libc::EINVAL,
            "{bytes} bytes of device memory are more than max_dm_size, {most}."
        ));
    }
    let (mut start, mut page) = (0, 0);
    let handle = device
        .kernel
        .alloc_dm(wanted)
        .value(MLX5_IB_ATTR_ALLOC_DM_REQ_TYPE, u64::from(MLX5_IB_UAPI_DM_TYPE_MEMIC))
        .output(MLX5_IB_ATTR_ALLOC_DM_RESP_START_OFFSET, &mut start)
        .output(MLX5_IB_ATTR_ALLOC_DM_RESP_PAGE_INDEX, &mut page)
        .create(UVERBS_ATTR_ALLOC_DM_HANDLE)?;
    let object = device.kernel.own(Kind::DM, handle);
    Ok((object, map(device, page, start, bytes)?))
}

pub fn import(device: &Device, handle: u32) -> Result<DeviceMemory> {
    let (mut start, mut page, mut bytes) = (0, 0, 0);
    device
        .kernel
        .method(UVERBS_OBJECT_DM, MLX5_IB_METHOD_DM_QUERY)
        .object(MLX5_IB_ATTR_QUERY_DM_REQ_HANDLE, handle)
        .output(MLX5_IB_ATTR_QUERY_DM_RESP_START_OFFSET, &mut start)
        .output(MLX5_IB_ATTR_QUERY_DM_RESP_PAGE_INDEX, &mut page)
        .output(MLX5_IB_ATTR_QUERY_DM_RESP_LENGTH, &mut bytes)
        .call()?;
    map(device, page, start, bytes)
}

fn map(device: &Device, page: u16, start: usize, bytes: usize) -> Result<DeviceMemory> {
    let offset = Mlx5::page_offset(MLX5_IB_MMAP_DEVICE_MEM, page.into());
    let mapping = device.kernel.map(offset, bytes.next_multiple_of(page_size()), Access::Write)?;
    Ok(DeviceMemory { mapping, file_offset: offset, start: start % page_size(), bytes })
}
