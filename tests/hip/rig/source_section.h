// A code object carries its own source in one extra ELF section, which no loader maps. So the
// simulator finds the source even when the code comes from a disk cache or another process.
#pragma once

#include <elf.h>

#include <cstring>
#include <string>
#include <string_view>

namespace rig {

constexpr Elf64_Word kSourceSection = SHT_LOUSER + 0x516;

// Appends the source and a longer section table. No byte that the GPU would see changes.
inline std::string with_source(std::string code, std::string_view source) {
  Elf64_Ehdr header;
  memcpy(&header, code.data(), sizeof header);
  std::string table = code.substr(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));

  Elf64_Shdr section{};
  section.sh_type = kSourceSection;
  section.sh_offset = code.size();
  section.sh_size = source.size();
  section.sh_addralign = 1;
  table.append(reinterpret_cast<char*>(&section), sizeof section);

  code += source;
  code.resize((code.size() + 7) & ~size_t{7});
  header.e_shoff = code.size();
  header.e_shnum += 1;
  memcpy(code.data(), &header, sizeof header);
  return code + table;
}

}  // namespace rig
