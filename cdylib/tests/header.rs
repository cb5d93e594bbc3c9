//! `ferroce.h` is what cbindgen makes of `src/api.rs`.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let bindings =
        cbindgen::Builder::new().with_config(config).with_src(root.join("src/api.rs")).generate().unwrap();
    let (file, mut generated) = (root.join("include/ferroce.h"), Vec::new());
    bindings.write(&mut generated);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&file, &generated).unwrap();
    }
    assert_eq!(fs::read_to_string(file).unwrap(), String::from_utf8(generated).unwrap());
}
