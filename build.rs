fn main() {
    // The binary embeds these folders, and a new file in one must rebuild it.
    println!("cargo::rerun-if-changed=migrations");
    println!("cargo::rerun-if-changed=tools/examples");
    println!("cargo::rerun-if-changed=tools/connectors");
}
