# The hook calls the Makefile, so that it uses the same pinned linters as CI.
repos:
  - repo: local
    hooks:
      - id: style
        name: clang-format and ruff (`make format` mends the layout)
        entry: make --silent lint-style
        language: system
        pass_filenames: false
        types_or: [c, c++, cuda, python, pyi]
