use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use libtest_mimic::{Failed, Trial};
use tar::EntryType;
use tempfile::TempDir;
use toolbus_packages::{
    Cache, Environment, EnvironmentKind, EnvironmentSpec, Error, PinnedEnvironment,
};

use crate::images::Item::{Dir, File, HardLink, Mode, Special, Symlink};
use crate::images::{
    self, ARCHITECTURE, Item, MODIFIED, OCI, docker_archive, gzip, listing, oci_archive, tar,
};
use crate::{
    assert_permanent_error, assert_world_readable, install, pin, prefix_from, trials, wait_until,
    worker,
};

pub fn all() -> Vec<Trial> {
    trials![
        layers_are_applied_in_order,
        an_oci_archive_gives_this_platforms_image,
        a_changed_or_malformed_archive_is_refused,
        links_resolve_inside_the_root,
        no_random_layer_reaches_outside_the_root,
        a_killed_unpacking_is_redone_once,
    ]
    .into()
}

/// A cache, an archive, and a folder beside them that no image may change.
struct Fixture {
    dir: TempDir,
    cache: Cache,
    archive: PathBuf,
    outside: String,
}

impl Fixture {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let outside = dir.path().join("outside").to_string_lossy().into_owned();
        fs::create_dir(&outside).unwrap();
        fs::write(format!("{outside}/a"), "untouched").unwrap();
        Self {
            cache: Cache::at(dir.path().join("cache")),
            archive: dir.path().join("image.tar"),
            outside,
            dir,
        }
    }

    fn pin(&self, archive: &[u8]) -> Result<PinnedEnvironment, Error> {
        fs::write(&self.archive, archive).unwrap();
        pin(&self.cache, EnvironmentSpec::ImageArchive(&self.archive))
    }

    fn unpack(&self, layers: &[&[Item]]) -> Result<Environment, Error> {
        let layers: Vec<_> = layers.iter().map(|items| tar(items)).collect();
        install(&self.cache, &self.pin(&docker_archive(&layers))?)
    }

    fn is_contained(&self) -> bool {
        let outside = self.dir.path().join("outside");
        listing(&outside) == ["a=untouched"]
            && fs::metadata(outside.join("a")).unwrap().nlink() == 1
            && fs::read_dir(self.dir.path()).unwrap().count() == 3
    }
}

/// The relative path from an unpacked root up to the fixture's own folder.
const UP: &str = "../../../..";

fn layers_are_applied_in_order() -> Result<(), Failed> {
    let lower = tar(&[
        Dir("./"),
        Dir("usr/bin"),
        Symlink("bin", "usr/bin"),
        Mode("usr/bin/su", 0o6777),
        File("gone/file", b"1"),
        File("opaque/old", b"1"),
        File("opaque/deep/old", b"1"),
        File("was-dir/file", b"1"),
        File("was-file", b"1"),
        File("shared", b"1"),
        HardLink("twin", "shared"),
        Special("null", EntryType::Char),
        Special("pipe", EntryType::Fifo),
    ]);
    let middle = tar(&[
        File("bin/tool", b"2"),
        File(".wh.gone", b""),
        File("never/.wh.there", b""),
        File("opaque/deep/new", b"2"),
        File("opaque/.wh..wh..opq", b""),
        File("opaque/new", b"2"),
    ]);
    let upper = tar(&[
        File("was-dir", b"3"),
        Dir("was-file"),
        File("shared", b"3"),
        File(".wh.shared", b""),
    ]);
    let fixture = Fixture::new();
    let pinned = fixture.pin(&docker_archive(&[
        lower,
        gzip(&middle),
        zstd::encode_all(&upper[..], 1)?,
    ]))?;
    let root = prefix_from(worker(&fixture.cache, &pinned).spawn()?);

    let expected = "bin->usr/bin opaque/ opaque/deep/ opaque/deep/new=2 opaque/new=2 \
        shared=3 twin=1 usr/ usr/bin/ usr/bin/su= usr/bin/tool=2 was-dir=3 was-file/";
    assert_eq!(listing(&root).join(" "), expected);
    assert_world_readable(&root);
    let su = fs::metadata(root.join("bin/su"))?;
    assert_eq!((su.mode() & 0o7777, su.mtime()), (0o755, MODIFIED as i64));

    fs::remove_file(&fixture.archive)?;
    let environment = install(&fixture.cache, &pinned)?;
    assert_eq!(
        (environment.kind, &environment.path),
        (EnvironmentKind::Root, &root)
    );
    assert_eq!(
        environment.env,
        [
            ("PATH".into(), "/opt/bin".into()),
            ("SUM".into(), "1+1=2".into())
        ]
    );
    Ok(())
}

fn an_oci_archive_gives_this_platforms_image() -> Result<(), Failed> {
    let layer = gzip(&tar(&[File("a", b"ours")]));
    let config = images::config(ARCHITECTURE);
    let other_config = images::config("mips");
    let ours = images::manifest(OCI, &config, std::slice::from_ref(&layer));
    let other = images::manifest(OCI, &other_config, &[]);
    let inner = images::index(OCI, &[(Some("mips"), &other), (Some(ARCHITECTURE), &ours)]);
    let blobs: [&[u8]; 6] = [&layer, &config, &other_config, &ours, &other, &inner];
    let archive = |entries: &[(Option<&str>, &[u8])]| {
        gzip(&oci_archive(&images::index(OCI, entries), &blobs))
    };

    let fixture = Fixture::new();
    let bytes = archive(&[(None, &inner)]);
    let pinned = fixture.pin(&bytes)?;
    assert_eq!(
        pinned.summary(),
        [format!(
            "{}@{}",
            fixture.archive.display(),
            images::digest(&bytes)
        )]
    );
    assert_eq!(listing(&install(&fixture.cache, &pinned)?.path), ["a=ours"]);
    assert_permanent_error(
        fixture.pin(&archive(&[(Some("mips"), &other)])),
        "no build for linux/",
    );
    assert_permanent_error(
        fixture.pin(&archive(&[(None, &other)])),
        "is for linux/mips",
    );
    assert_permanent_error(
        fixture.pin(&archive(&[(None, &ours), (None, &other)])),
        "several images",
    );
    Ok(())
}

fn a_changed_or_malformed_archive_is_refused() -> Result<(), Failed> {
    let fixture = Fixture::new();
    let pinned = fixture.pin(&docker_archive(&[tar(&[File("a", b"1")])]))?;
    assert_ne!(
        fixture
            .pin(&docker_archive(&[tar(&[File("a", b"2")])]))?
            .id(),
        pinned.id()
    );
    assert_permanent_error(install(&fixture.cache, &pinned), "has changed");

    assert_permanent_error(fixture.pin(&[b'x'; 2000]), "not a well-formed tar archive");
    assert_permanent_error(fixture.pin(&tar(&[File("a", b"1")])), "has no `index.json`");
    assert_permanent_error(
        fixture.pin(&tar(&[Symlink(
            "manifest.json",
            &format!("{}/a", fixture.outside),
        )])),
        "has no",
    );
    assert_permanent_error(
        pin(
            &fixture.cache,
            EnvironmentSpec::ImageArchive(fixture.dir.path()),
        ),
        "is not a file",
    );
    assert_permanent_error(
        pin(
            &fixture.cache,
            EnvironmentSpec::ImageArchive(&fixture.dir.path().join("no")),
        ),
        "does not exist",
    );

    let with_layer = |layer: &[u8]| {
        install(
            &fixture.cache,
            &fixture.pin(&docker_archive(&[layer.to_vec()]))?,
        )
    };
    let whole = tar(&[File("a", &[0; 4096])]);
    assert_permanent_error(with_layer(&whole[..3000]), "cut short");
    assert_permanent_error(with_layer(&gzip(&whole)[..40]), "cannot be used");
    assert_permanent_error(
        fixture.unpack(&[&[File(&"a".repeat(2 << 20), b"")]]),
        "header of a file is too long",
    );
    assert_permanent_error(
        fixture.unpack(&[&[File(&("a/".repeat(200) + "a"), b"")]]),
        "too deep",
    );
    assert_permanent_error(
        fixture.unpack(&[&[Symlink("a", "a"), File("a/b", b"")]]),
        "too many links",
    );

    let mut header = tar::Header::new_gnu();
    header.set_path("huge")?;
    header.set_size(1 << 40);
    header.set_cksum();
    assert_permanent_error(with_layer(header.as_bytes()), "unpacks to more than");
    Ok(())
}

fn links_resolve_inside_the_root() -> Result<(), Failed> {
    let fixture = Fixture::new();
    let outside = fixture.outside.as_str();
    let above = format!("{UP}/outside");
    let absolute = format!("{outside}/a");
    let relative = format!("{above}/a");
    for (target, inside) in [(outside, &outside[1..]), (&above, "outside")] {
        let root = fixture.unpack(&[&[Symlink("out", target)], &[File("out/a", b"in")]])?;
        assert_eq!(fs::read(root.path.join(inside).join("a"))?, b"in");
        fixture.unpack(&[
            &[Symlink("out", target)],
            &[File("out/.wh.a", b""), File("out/.wh..wh..opq", b"")],
        ])?;
        assert_permanent_error(
            fixture.unpack(&[&[Symlink("out", target), HardLink("b", "out/a")]]),
            "hard link",
        );
    }
    assert_eq!(
        listing(
            &fixture
                .unpack(&[&[Symlink("b", &absolute), File("b", b"in")]])?
                .path
        ),
        ["b=in"]
    );
    assert!(
        fixture
            .unpack(&[&[File(&absolute, b"in")]])?
            .path
            .join(&absolute[1..])
            .exists()
    );
    assert_permanent_error(fixture.unpack(&[&[File(&relative, b"in")]]), "`..`");
    assert_permanent_error(fixture.unpack(&[&[HardLink("b", &relative)]]), "`..`");
    assert_permanent_error(fixture.unpack(&[&[HardLink("b", &absolute)]]), "hard link");
    assert_permanent_error(fixture.unpack(&[&[File(".wh...", b"")]]), "names no file");
    assert!(fixture.is_contained());
    Ok(())
}

fn no_random_layer_reaches_outside_the_root() -> Result<(), Failed> {
    let fixture = Fixture::new();
    let above = format!("{UP}/outside");
    let file = format!("{}/a", fixture.outside);
    let targets = [
        "a",
        "b",
        "a/b",
        ".",
        &fixture.outside,
        &file,
        &above,
        "b/a",
        "c/../a",
    ];
    let mut unpacked = 0;
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let names: Vec<String> = (0..8)
            .map(|_| {
                let parent = random
                    .choice(["", "", "./", "a/", "b/", "a/b/", "b/a/"])
                    .unwrap();
                parent.to_owned()
                    + random
                        .choice(["a", "a", "b", "b", ".wh.a", ".wh.b", ".wh..wh..opq"])
                        .unwrap()
            })
            .collect();
        let items: Vec<_> = (names.iter())
            .map(|name| match random.u8(..10) {
                0..2 => File(name, b"in"),
                2..4 => Dir(name),
                4 => HardLink(name, random.choice(targets).unwrap()),
                _ => Symlink(name, random.choice(targets).unwrap()),
            })
            .collect();
        match fixture.unpack(&[&items[..4], &items[4..]]) {
            Ok(_) => unpacked += 1,
            Err(error) => assert!(
                !error.is_transient(),
                "seed {seed}: {}",
                error.message_with_causes()
            ),
        }
        assert!(fixture.is_contained(), "seed {seed}: {items:?}");
    }
    assert!(unpacked > 50, "only {unpacked} images were well formed");
    Ok(())
}

fn a_killed_unpacking_is_redone_once() -> Result<(), Failed> {
    let fixture = Fixture::new();
    let names: Vec<_> = (0..5000).map(|n| n.to_string()).collect();
    let pinned = fixture.pin(&docker_archive(&[tar(&names
        .iter()
        .map(|name| File(name, b""))
        .collect::<Vec<_>>())]))?;
    let root = fixture
        .cache
        .path()
        .join("environments")
        .join(pinned.id())
        .join("files");
    let mut victim = worker(&fixture.cache, &pinned).spawn()?;
    wait_until(|| root.join("0").exists() || victim.try_wait().unwrap().is_some());
    victim.kill()?;
    victim.wait()?;

    let rivals = [
        worker(&fixture.cache, &pinned).spawn()?,
        worker(&fixture.cache, &pinned).spawn()?,
    ];
    assert_eq!(rivals.map(prefix_from), [root.clone(), root.clone()]);
    assert_eq!(listing(&root).len(), names.len());
    assert_world_readable(&root);
    Ok(())
}
