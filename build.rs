fn main() {
    // The binary embeds both folders, and a new file in either must rebuild it.
    println!("cargo::rerun-if-changed=migrations");
    println!("cargo::rerun-if-changed=tools/examples");
}
