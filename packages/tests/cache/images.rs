//! Builds layers, archives and manifests.

use std::io::Write;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use rattler_digest::{Sha256, compute_bytes_digest};
use serde_json::{Value, json};
use tar::{EntryType, Header};
use walkdir::WalkDir;

pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") {
    "arm64"
} else {
    "amd64"
};
pub const MODIFIED: u64 = 1_700_000_000;

/// The media types of an index, a manifest, a configuration and a layer.
pub type MediaTypes = [&'static str; 4];
pub const OCI: MediaTypes = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.oci.image.layer.v1.tar+gzip",
];

#[derive(Clone, Copy, Debug)]
pub enum Item<'a> {
    File(&'a str, &'a [u8]),
    /// A file with this mode.
    Mode(&'a str, u32),
    Dir(&'a str),
    Symlink(&'a str, &'a str),
    HardLink(&'a str, &'a str),
    Special(&'a str, EntryType),
}

/// Names go in unchecked, as GNU long names.
pub fn tar(items: &[Item]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    let mut append = |kind, mode, data: &[u8]| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_mtime(MODIFIED);
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data).unwrap();
    };
    for &item in items {
        let (name, kind, mode, data, target): (_, _, _, &[u8], _) = match item {
            Item::File(name, data) => (name, EntryType::Regular, 0o600, data, None),
            Item::Mode(name, mode) => (name, EntryType::Regular, mode, b"", None),
            Item::Dir(name) => (name, EntryType::Directory, 0, b"", None),
            Item::Symlink(name, target) => (name, EntryType::Symlink, 0o777, b"", Some(target)),
            Item::HardLink(name, target) => (name, EntryType::Link, 0o777, b"", Some(target)),
            Item::Special(name, kind) => (name, kind, 0o666, b"", None),
        };
        append(EntryType::GNULongName, 0, name.as_bytes());
        if let Some(target) = target {
            append(EntryType::GNULongLink, 0, target.as_bytes());
        }
        append(kind, mode, data);
    }
    builder.into_inner().unwrap()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn digest(bytes: &[u8]) -> String {
    format!(
        "sha256:{}",
        hex::encode(compute_bytes_digest::<Sha256>(bytes))
    )
}

pub fn config(architecture: &str) -> Vec<u8> {
    let config = json!({"Env": ["PATH=/opt/bin", "SUM=1+1=2"], "Cmd": null});
    json!({"os": "linux", "architecture": architecture, "config": config})
        .to_string()
        .into_bytes()
}

pub fn manifest(media_types: MediaTypes, config: &[u8], layers: &[Vec<u8>]) -> Vec<u8> {
    let layers: Vec<_> = layers
        .iter()
        .map(|layer| descriptor(media_types[3], layer))
        .collect();
    let config = descriptor(media_types[2], config);
    json!({"schemaVersion": 2, "mediaType": media_types[1], "config": config, "layers": layers})
        .to_string()
        .into_bytes()
}

/// Takes each manifest with its architecture, if that is to be stated.
pub fn index(media_types: MediaTypes, manifests: &[(Option<&str>, &[u8])]) -> Vec<u8> {
    let entries = manifests.iter().map(|(architecture, manifest)| {
        let mut entry = descriptor(media_types[1], manifest);
        if let Some(architecture) = architecture {
            entry["platform"] = json!({"os": "linux", "architecture": architecture});
        }
        entry
    });
    let entries: Vec<_> = entries.collect();
    json!({"schemaVersion": 2, "mediaType": media_types[0], "manifests": entries})
        .to_string()
        .into()
}

fn descriptor(media_type: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": digest(bytes), "size": bytes.len()})
}

/// Each layer is named through a link, as `docker save` names one that occurs twice.
pub fn docker_archive(layers: &[Vec<u8>]) -> Vec<u8> {
    let names: Vec<_> = (0..layers.len())
        .map(|n| {
            [
                format!("{n}.tar"),
                format!("{n}/layer.tar"),
                format!("../{n}.tar"),
            ]
        })
        .collect();
    let links: Vec<_> = names.iter().map(|[_, link, _]| link).collect();
    let manifest = json!([{"Config": "config.json", "Layers": links}]).to_string();
    let config = config(ARCHITECTURE);
    let mut items = vec![
        Item::File("config.json", &config),
        Item::File("manifest.json", manifest.as_bytes()),
    ];
    for ([file, link, target], layer) in names.iter().zip(layers) {
        items.extend([Item::File(file, layer), Item::Symlink(link, target)]);
    }
    tar(&items)
}

pub fn oci_archive(index: &[u8], blobs: &[&[u8]]) -> Vec<u8> {
    let names: Vec<_> = blobs
        .iter()
        .map(|blob| format!("./blobs/{}", digest(blob).replace(':', "/")))
        .collect();
    let blobs = names
        .iter()
        .zip(blobs)
        .map(|(name, blob)| Item::File(name, blob));
    tar(&blobs
        .chain([Item::File("./index.json", index)])
        .collect::<Vec<_>>())
}

/// `dir/`, `file=contents` and `link->target`, in order.
pub fn listing(root: &Path) -> Vec<String> {
    let entries = WalkDir::new(root)
        .min_depth(1)
        .sort_by_file_name()
        .into_iter()
        .map(Result::unwrap);
    let describe = |entry: walkdir::DirEntry| {
        let name = entry.path().strip_prefix(root).unwrap().display();
        if entry.path_is_symlink() {
            format!("{name}->{}", entry.path().read_link().unwrap().display())
        } else if entry.file_type().is_dir() {
            format!("{name}/")
        } else {
            format!("{name}={}", std::fs::read_to_string(entry.path()).unwrap())
        }
    };
    entries.map(describe).collect()
}
