fn main() {
    // The worker embeds these folders, and a new file in one must rebuild it.
    for folder in ["hosts", "../sdk/python/toolbus", "../sdk/typescript/src"] {
        println!("cargo::rerun-if-changed={folder}");
    }
}
