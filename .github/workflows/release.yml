# A tag vX.Y.Z publishes the images, the chart and the packages. docs/contributing.md has the settings.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  names:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      version: ${{ steps.names.outputs.version }}
      image: ${{ steps.names.outputs.image }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - id: names
        env:
          REGISTRY: ${{ vars.REGISTRY }}
        run: |
          version=$(.ci/version "$GITHUB_REF_NAME")
          echo "version=$version" >>"$GITHUB_OUTPUT"
          echo "image=${REGISTRY:?set the repository variable REGISTRY}/${GITHUB_REPOSITORY,,}" >>"$GITHUB_OUTPUT"

  tests:
    needs: names
    uses: ./.github/workflows/tests.yml

  e2e:
    needs: names
    uses: ./.github/workflows/e2e.yml

  packages:
    needs: names
    uses: ./.github/workflows/packages.yml

  image:
    needs: [names, tests, e2e, packages]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        include:
          - {suffix: amd64, runner: ubuntu-24.04}
          - {suffix: arm64, runner: ubuntu-24.04-arm}
          - {suffix: cuda, runner: ubuntu-24.04, target: cuda}
    env:
      IMAGE: ${{ needs.names.outputs.image }}:${{ needs.names.outputs.version }}-${{ matrix.suffix }}
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Make room for the CUDA libraries
        if: matrix.target == 'cuda'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build
        run: |
          docker build --file deploy/Dockerfile --tag "$IMAGE" ${TARGET:+--target "$TARGET"} \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" .
      - name: Try
        run: |
          docker run --rm --interactive "$IMAGE" render - <deploy/examples/demo.yaml
          docker run --rm --entrypoint python "$IMAGE" -c "import tercet_workers.backends.fused.loading${TARGET:+, torch}"
      - name: Push
        env:
          LOGIN: ${{ vars.REGISTRY_USER || github.actor }}
          TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
        run: |
          docker login "${IMAGE%%/*}" --username "$LOGIN" --password-stdin <<<"$TOKEN"
          docker push "$IMAGE"

  publish:
    needs: [names, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    env:
      IMAGE: ${{ needs.names.outputs.image }}
      VERSION: ${{ needs.names.outputs.version }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: package-*
          merge-multiple: true
          path: dist
      - name: Log in
        env:
          LOGIN: ${{ vars.REGISTRY_USER || github.actor }}
          TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
        run: |
          docker login "${IMAGE%%/*}" --username "$LOGIN" --password-stdin <<<"$TOKEN"
          helm registry login "${IMAGE%%/*}" --username "$LOGIN" --password-stdin <<<"$TOKEN"
      - name: Give both architectures one tag
        run: docker buildx imagetools create --tag "$IMAGE:$VERSION" "$IMAGE:$VERSION"-{amd64,arm64}
      - name: Push the chart, with that image as its default
        run: |
          sed -i "s|^  repository: tercet$|  repository: $IMAGE|" charts/tercet/values.yaml
          helm template tercet charts/tercet | grep --fixed-strings "$IMAGE:$VERSION"
          helm package charts/tercet --destination dist
          helm push "dist/tercet-$VERSION.tgz" "oci://${IMAGE%/*}/charts"
      - name: Make the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "v$VERSION" dist/* --verify-tag --generate-notes

  pypi:
    if: vars.PUBLISH_TO_PYPI == 'true'
    needs: publish
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: package-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@dc37677b2e1c63e2034f94d8a5b11f265b73ba33 # v1.14.2
