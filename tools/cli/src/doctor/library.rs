//! The libibverbs in use, and the providers that it is configured to load.

use std::ffi::{CStr, CString};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Libibverbs {
    pub path: PathBuf,
    /// The release of rdma-core, such as `44.0`.
    pub release: String,
    /// How the file names of its providers end, such as `-rdmav34.so`.
    pub provider_suffix: String,
    pub provider_directory: Option<PathBuf>,
    /// Where its `.driver` files are.
    pub configuration: PathBuf,
}

/// A `driver` line of a `.driver` file.
#[derive(Serialize, Deserialize)]
pub struct Driver {
    pub name: String,
    pub named_by: PathBuf,
    /// Why libibverbs cannot load it.
    pub fault: Option<String>,
}

/// The sorted entries of a directory. There are none if it cannot be read.
pub fn entries(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort_by_cached_key(|path| (path.as_os_str().len(), path.clone()));
    paths
}

pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The drivers that the text of a `.driver` file names.
pub fn driver_names(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["driver", name, ..] => Some(name),
        _ => None,
    })
}

impl Libibverbs {
    /// libibverbs has no call that tells its directories, so this searches its file for the compiled-in strings.
    pub fn find() -> Result<Self> {
        let path = ferroce_verbs::library_path()?;
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let texts = || bytes.split(|&byte| byte == 0).filter_map(|text| str::from_utf8(text).ok());
        let patterns =
            || texts().filter_map(|text| text.split_once("lib%s").filter(|it| it.1.starts_with("-rdmav")));
        let unknown = || format!("{} does not say where its providers are", path.display());
        Ok(Self {
            // The name is libibverbs.so.1.NODE.MAJOR.MINOR.
            release: file_name(&path).splitn(5, '.').nth(4).unwrap_or("unknown").into(),
            provider_suffix: patterns().next().with_context(unknown)?.1.into(),
            provider_directory: patterns().map(|it| it.0).find(|it| !it.is_empty()).map(PathBuf::from),
            configuration: texts().find(|text| text.ends_with("/libibverbs.d")).with_context(unknown)?.into(),
            path,
        })
    }

    /// Tries to load each driver as libibverbs would. That registers them, so the devices must be listed first.
    pub fn drivers(&self) -> Vec<Driver> {
        let mut drivers = Vec::new();
        for file in entries(&self.configuration) {
            for name in driver_names(&fs::read_to_string(&file).unwrap_or_default()) {
                drivers.push(Driver { name: name.into(), named_by: file.clone(), fault: self.fault(name) });
            }
        }
        drivers
    }

    fn fault(&self, name: &str) -> Option<String> {
        let stems = match name.starts_with('/') {
            true => vec![PathBuf::from(name)],
            false => {
                let places = self.provider_directory.iter().cloned().chain([PathBuf::new()]);
                places.map(|place| place.join(format!("lib{name}"))).collect()
            }
        };
        let files: Vec<_> =
            stems.iter().map(|stem| format!("{}{}", stem.display(), self.provider_suffix)).collect();
        let errors: Vec<_> = files.iter().map(|file| load(file).err()).collect::<Option<_>>()?;
        if Path::new(&files[0]).exists() {
            return Some(format!("{} cannot be loaded: {}", files[0], errors[0]));
        }
        let family = format!("{}-rdmav", file_name(&stems[0]));
        let beside =
            entries(stems[0].parent()?).into_iter().find(|other| file_name(other).starts_with(&family));
        Some(match beside {
            Some(other) => format!(
                "{} is missing, and {} is for another version of libibverbs",
                files[0],
                file_name(&other)
            ),
            None => format!("{} is missing", files[0]),
        })
    }
}

fn load(file: &str) -> Result<(), String> {
    let file = CString::new(file).map_err(|error| error.to_string())?;
    // SAFETY: libibverbs would load this file into the same process. After a failure, dlerror gives a C string.
    unsafe {
        match libc::dlopen(file.as_ptr(), libc::RTLD_NOW).is_null() {
            true => Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned()),
            false => Ok(()),
        }
    }
}

impl Driver {
    pub fn is_ferroce(&self) -> bool {
        self.provider() == "ferroce"
    }

    /// The provider's name, also where the line gives a path.
    pub fn provider(&self) -> String {
        if self.name.starts_with('/') { provider_name(Path::new(&self.name)) } else { self.name.clone() }
    }
}

/// `mlx5` for `libmlx5.so.1` and for `libmlx5-rdmav34.so`.
pub fn provider_name(library: &Path) -> String {
    let name = file_name(library);
    name.trim_start_matches("lib").split(['.', '-']).next().unwrap_or_default().into()
}
