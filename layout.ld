/* Most of an agent's resident memory is its code, which Linux maps in runs of 64 KiB or more. So the code that an agent
   never runs, or runs only with TLS, is kept in one place and stays on the disk. */
SECTIONS {
  .text.rare : {
    *(
      .text.*attache*deploy* .text.*hcl* .text.*winnow* .text.*rcgen* .text.*yasna*
      .text.*attache*backup* .text.*object_store* .text.*quick_xml* .text.*chrono* .text.*lzma_rust2* .text.*miniz_oxide*
      .text.*serde_saphyr* .text.*granit* .text.*comfy_table* .text.*indicatif* .text.*clap_complete*
      .text.*gimli* .text.*addr2line*
      .text.*rustls* .text.*webpki* .text.*h2..* .text._ZN2h2*
    )
  }
} INSERT BEFORE .text;
